"""`calibrate`: the reference runs that turn a provisional benchmark into a calibrated one."""

import fcntl
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.commands.calibrated import write_calibration
from reasoning_grpo.commands.run import join_run
from reasoning_grpo.commands.run_series import in_folder, make_run, require_same_work
from reasoning_grpo.compliance.targets import Untrained, require_accuracy
from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.console import kept_console
from reasoning_grpo.launch.inputs import EVALUATE, Inputs, launch, ready_inputs, require_shared_folder, resolved
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.reading.rows import AnswerRow, read_rows

Run = tuple[Config, RunFolder]


@dataclass(frozen=True)
class Study:
    """Which runs to make."""

    seeds: int
    other_seeds: int
    other_prompts: Sequence[int]
    target: float | None  # None keeps the benchmark's own, or has one proposed if that is provisional


def calibrate(config: Config, config_filename: str, study: Study, node: Node) -> int:
    if config.seed is not None:
        raise BadInput("`calibrate` draws a fresh seed for each run. Leave out seed, or set seed=null.")
    if config.next_evaluation(after=0) > config.max_steps:
        raise BadInput("No evaluation is due within max_steps. Raise it, or lower eval.every_samples.")
    require_accuracy(study.target)
    require_shared_folder(config)
    target = study.target or (None if config.eval.provisional else config.eval.target)
    inputs = ready_inputs(config, for_training=True)
    root = RunFolder.create(config.output_dir, f"calibration-{config.benchmark}").path
    if not node.number and any(root.iterdir()) and not (root / ".untrained.lock").exists():  # its first file
        RunFolder(root).require_unused()
    runs = _plan(config, study, target, root)
    for one, folder in runs:
        require_same_work(one, inputs, folder)

    with _turn(root / "untrained", node, wait=True):
        untrained = _measure_untrained(config, inputs, RunFolder(root / "untrained"), node)
    print(untrained.describe(), flush=True)
    if target:
        untrained.require_clear_of(target)
    elif config.eval.target <= untrained.floor:
        print(f"So the provisional target of {config.eval.target:g} cannot stay. Another will be proposed.", flush=True)
    _make_runs(runs, config_filename, node, root)
    if node.number:
        return 0
    with _turn(root / "results", node, wait=True):
        if going := sum(not resuming.has_finished(folder) for _, folder in runs):
            print(f"\nOther processes are making the last {going} runs. The one that ends last writes the files.")
            return 0
        return write_calibration(config, inputs, [folder for _, folder in runs], untrained, target, root)


def _plan(config: Config, study: Study, target: float | None, root: Path) -> list[Run]:
    """The batch sizes take turns, so that one which does not fit shows early."""
    # Without a target, runs go on to max_steps. Those that went further than a target serve for it too.
    begun = (RunFolder(path) for path in sorted(root.glob("runs/*/run_*")))
    earlier = next((resuming.earlier_config(one).eval.target for one in begun if one.is_set_up), 0)
    if (stop := max(target or 1.0, earlier)) != config.eval.target:
        config = changed(config, {"division": "open", "eval.target": stop})
    own = config.prompts_per_step
    others = study.other_prompts or [max(own // 2, 1), own * 2]
    counts = {own: study.seeds} | {prompts: study.other_seeds for prompts in others if prompts != own}
    runs = []
    for number in range(max(counts.values())):
        for prompts in (prompts for prompts, count in counts.items() if number < count):
            steps = config.max_steps if stop < 1 else -(-config.max_steps * own // prompts)  # equally many samples
            one = changed(config, {"prompts_per_step": prompts, "max_steps": steps})
            runs.append((one, RunFolder(root / "runs" / f"gbs{one.samples_per_step}" / f"run_{number}")))
    return runs


def _make_runs(runs: Sequence[Run], config_filename: str, node: Node, root: Path) -> None:
    advice, is_estimated = f"To finish the calibration, repeat the command with output_dir={root}", False
    for number, (one, folder) in enumerate(runs, 1):
        with _turn(folder.path, node, wait=False) as is_ours:
            if not is_ours or resuming.has_finished(folder):
                continue
            if node.number:
                join_run(in_folder(one, folder), node.for_job(number))
                continue
            print(f"\nRun {number} of {len(runs)}, at batch {one.samples_per_step}", flush=True)
            began = time.monotonic()
            make_run(one, config_filename, folder, node.for_job(number), advice)
        if not is_estimated:
            is_estimated, left = True, sum(not resuming.has_finished(other) for _, other in runs)
            minutes = left * (time.monotonic() - began) / 60
            estimate = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.1f} hours"
            print(f"Estimate: at this run's pace, the other {left} runs take about {estimate}.", flush=True)


@contextmanager
def _turn(path: Path, node: Node, wait: bool) -> Iterator[bool]:
    """Whether the work at `path` is this process's, since several may share a calibration."""
    if node.number:
        yield True
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        is_ours = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:  # some network file systems have no locks
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours


def _measure_untrained(config: Config, inputs: Inputs, folder: RunFolder, node: Node) -> Untrained:
    config = resolved(changed(config, {"seed": 0, "evaluate.samples": None}))
    answers, problems = folder.evaluation(0), inputs.data.manifest()["eval"]["problems"]
    if answers.exists() and answers.read_bytes().count(b"\n") == problems:
        earlier = resuming.earlier_config(folder)
        same = {"seed": 0, "eval.target": config.eval.target}
        resuming.require_same_recipe(config, changed(earlier, same), folder)
    else:
        if not node.number:
            shutil.rmtree(folder.path, ignore_errors=True)
            folder.path.mkdir()
            save_config(config, folder.config)
        with kept_console(folder, node.number):
            launch(EVALUATE, config, folder, inputs, node)
    return Untrained(sum(row.correct for _, row in read_rows(answers, AnswerRow)), problems)
