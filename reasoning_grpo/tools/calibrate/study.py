"""Make the reference runs that turn a provisional benchmark into a calibrated one."""

import shutil
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import locked
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.inputs import EVALUATE, Inputs, ready_inputs, resolved
from reasoning_grpo.launch.jobs import run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.rows import EvalRow, read_rows
from reasoning_grpo.tools.calibrate.results import Calibration, write_calibration
from reasoning_grpo.tools.calibrate.targets import Untrained, require_accuracy
from reasoning_grpo.tools.plan.calibration import Study, batch_sizes
from reasoning_grpo.tools.submit.series import PlannedRun, make_runs, require_same_work


def run_study(config: Config, config_filename: str, study: Study, node: Node) -> Calibration | None:
    """Make or finish the reference runs. Return the results on the main node, and None on the others."""
    target = _checked_target(config, study)
    inputs = ready_inputs(config, for_training=True)
    root = RunFolder.create(config.output_dir, f"calibration-{config.benchmark}").path
    if node.is_main and any(root.iterdir()) and not (root / ".untrained.lock").exists():  # its first file
        RunFolder(root).require_unused()
    runs = _plan(config, study, target, root)
    for planned in (run for run in runs if run.folder.path.parent.exists()):
        with _claim(planned.folder.path, node, wait=False) as is_ours:
            if is_ours:  # or another process has looked at it, and may be moving its files
                require_same_work(planned, inputs)

    with _claim(root / "untrained", node, wait=True):
        untrained = _measure_untrained(config, inputs, RunFolder(root / "untrained"), node)
    print(untrained.describe(), flush=True)
    if target:
        untrained.require_clear_of(target)
    elif config.eval.is_reached_by(untrained.floor):
        print(f"So the provisional target of {config.eval.target:g} cannot stay. Another will be proposed.", flush=True)
    advice = f"To finish the calibration, repeat the command with output_dir={root}"
    deque(make_runs(runs, config_filename, node, advice, partial(_claim, node=node, wait=False)), maxlen=0)
    if not node.is_main:
        return None
    if left := [run for run in runs if not resuming.has_finished(run.folder)]:
        print(f"\nOther processes are making the last {len(left)} runs. This one waits, and takes over if one ends.")
        deque(make_runs(left, config_filename, node, advice, partial(_claim, node=node, wait=True)), maxlen=0)
    with _claim(root / "results", node, wait=True):
        folders, has_whole_curves = [run.folder for run in runs], runs[0].is_open_ended
        return write_calibration(config, inputs, folders, untrained, target, root, has_whole_curves)


def runs_to_make(config: Config, study: Study) -> list[PlannedRun]:
    """List the runs that the calibration has yet to finish, without writing or downloading anything."""
    root = RunFolder.at(config.output_dir or f"results/calibration-{config.benchmark}").path
    runs = _plan(config, study, _checked_target(config, study), root)
    return [run for run in runs if not resuming.has_finished(run.folder)]


def _checked_target(config: Config, study: Study) -> float | None:
    if config.eval.target is None:
        raise BadInput("`calibrate` needs a target to start from.", "Leave out eval.target=null.", key="eval.target")
    if config.seed is not None:
        raise BadInput("`calibrate` gives a fresh seed to each run. Leave out seed, or set seed=null.")
    if config.next_evaluation(after=0) > config.max_steps:
        raise BadInput("No evaluation is due within max_steps. Raise it, or lower eval.every_samples.")
    require_accuracy(study.target)
    return study.target or (None if config.eval.provisional else config.eval.target)


def _plan(config: Config, study: Study, target: float | None, root: Path) -> list[PlannedRun]:
    """List the runs. The batch sizes alternate, so that one which does not fit in memory fails early."""
    # Without a target, runs go on to max_steps. Those that went further than a target serve for it too.
    begun = (RunFolder(path) for path in sorted(root.glob("runs/*/run_*")))
    earlier = next((resuming.earlier_config(folder).eval.target for folder in begun if folder.is_set_up), 0) or 0
    stop = max(target or 1.0, earlier)
    is_open_ended = stop == 1 and target != 1
    if is_open_ended:
        config = changed(config, {"division": "open", "eval.target": 1.0, "eval.first_samples": 0})
    elif stop != config.eval.target:
        config = changed(config, {"division": "open", "eval.target": stop})
    sizes, runs = batch_sizes(config, study, is_open_ended), []
    for number in range(max(seeds for _, seeds in sizes)):
        for batch_config, seeds in sizes:
            if number < seeds:
                folder = RunFolder(root / "runs" / f"gbs{batch_config.samples_per_step}" / f"run_{number}")
                runs.append(PlannedRun(batch_config, folder, None, is_open_ended))
    return runs


def _claim(path: Path, node: Node, wait: bool) -> AbstractContextManager[bool]:
    """Lock the work at `path`, and yield whether this process got it. Several may share one calibration."""
    if not node.is_main:
        return nullcontext(True)
    path.parent.mkdir(parents=True, exist_ok=True)
    return locked(path.with_name(f".{path.name}.lock"), wait)


def _measure_untrained(config: Config, inputs: Inputs, folder: RunFolder, node: Node) -> Untrained:
    config = resolved(changed(config, {"seed": 0, "evaluate.samples": None}))
    completions, problems = folder.evaluation(0), inputs.data.manifest()["eval"]["problems"]
    samples = config.eval.samples or 1
    if completions.exists() and completions.read_bytes().count(b"\n") == problems * samples:
        earlier = resuming.earlier_config(folder)
        same = {"seed": 0, "eval.target": config.eval.target}
        resuming.require_same_recipe(config, changed(earlier, same), folder)
    else:
        if node.is_main:
            shutil.rmtree(folder.path, ignore_errors=True)
            folder.path.mkdir()
        run_job(EVALUATE, config, folder, inputs.model_folder, node, inputs.data)
    return Untrained(sum(row.correct for _, row in read_rows(completions, EvalRow)) / samples, problems)
