"""`calibrate`: the reference runs that turn a provisional benchmark into a calibrated one."""

import fcntl
import math
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.closed import range_violations
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.launch import resuming
from reasoning_grpo.runtime.launch.inputs import EVALUATE, Inputs, ready_inputs, resolved
from reasoning_grpo.runtime.launch.jobs import run_job
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import EvalRow, read_rows
from reasoning_grpo.tools.calibrate.results import write_calibration
from reasoning_grpo.tools.calibrate.targets import Untrained, require_accuracy
from reasoning_grpo.tools.submit.series import PlannedRun, make_runs, require_same_work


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
    target = study.target or (None if config.eval.provisional else config.eval.target)
    inputs = ready_inputs(config, for_training=True)
    root = RunFolder.create(config.output_dir, f"calibration-{config.benchmark}").path
    if node.is_main and any(root.iterdir()) and not (root / ".untrained.lock").exists():  # its first file
        RunFolder(root).require_unused()
    runs = _plan(config, study, target, root)
    for planned in (one for one in runs if one.folder.path.parent.exists()):
        with _turn(planned.folder.path, node, wait=False) as is_ours:
            if is_ours:  # or another process has looked at it, and may be moving its files
                require_same_work(planned, inputs)

    with _turn(root / "untrained", node, wait=True):
        untrained = _measure_untrained(config, inputs, RunFolder(root / "untrained"), node)
    print(untrained.describe(), flush=True)
    if target:
        untrained.require_clear_of(target)
    elif config.eval.target <= untrained.floor:
        print(f"So the provisional target of {config.eval.target:g} cannot stay. Another will be proposed.", flush=True)
    advice = f"To finish the calibration, repeat the command with output_dir={root}"
    deque(make_runs(runs, config_filename, node, advice, partial(_turn, node=node, wait=False)), maxlen=0)
    if not node.is_main:
        return 0
    if left := [one for one in runs if not resuming.has_finished(one.folder)]:
        print(f"\nOther processes are making the last {len(left)} runs. This one waits, and takes over if one ends.")
        deque(make_runs(left, config_filename, node, advice, partial(_turn, node=node, wait=True)), maxlen=0)
    with _turn(root / "results", node, wait=True):
        folders, has_whole_curves = [one.folder for one in runs], runs[0].is_open_ended
        return write_calibration(config, inputs, folders, untrained, target, root, has_whole_curves)


def _plan(config: Config, study: Study, target: float | None, root: Path) -> list[PlannedRun]:
    """The batch sizes take turns, so that one which does not fit shows early."""
    # Without a target, runs go on to max_steps. Those that went further than a target serve for it too.
    begun = (RunFolder(path) for path in sorted(root.glob("runs/*/run_*")))
    earlier = next((resuming.earlier_config(one).eval.target for one in begun if one.is_set_up), 0)
    stop = max(target or 1.0, earlier)
    is_open_ended = stop == 1 and target != 1
    if is_open_ended:
        config = changed(config, {"division": "open", "eval.target": 1.0, "eval.first_samples": 0})
    elif stop != config.eval.target:
        config = changed(config, {"division": "open", "eval.target": stop})
    own = config.prompts_per_step
    others = study.other_prompts or [max(own // 2, 1), own * 2]
    counts = {own: study.seeds} | {prompts: study.other_seeds for prompts in others if prompts != own}
    configs = {prompts: _at_batch(config, prompts, is_open_ended) for prompts in counts}
    return [
        PlannedRun(one, RunFolder(root / "runs" / f"gbs{one.samples_per_step}" / f"run_{number}"), None, is_open_ended)
        for number in range(max(counts.values()))
        for prompts, one in configs.items()
        if number < counts[prompts]
    ]


def _at_batch(config: Config, prompts: int, is_open_ended: bool) -> Config:
    """The rate goes with the square root of the batch, as the closed division's range does."""
    share = prompts / config.prompts_per_step
    steps = math.ceil(config.max_steps / share)  # for equally many samples
    changes = {
        "prompts_per_step": prompts,
        "max_steps": steps if is_open_ended else max(steps, config.max_steps),
        "optimizer.learning_rate": config.optimizer.learning_rate * math.sqrt(share),
    }
    if violations := range_violations(one := changed(config, changes)):
        raise BadInput(f"--prompts {prompts}: {' '.join(violations.values())}", "Choose a batch within the range.")
    return one


@contextmanager
def _turn(path: Path, node: Node, wait: bool) -> Iterator[bool]:
    """Whether the work at `path` is this process's, since several may share a calibration."""
    if not node.is_main:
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
    samples = config.eval.samples or 1
    if answers.exists() and answers.read_bytes().count(b"\n") == problems * samples:
        earlier = resuming.earlier_config(folder)
        same = {"seed": 0, "eval.target": config.eval.target}
        resuming.require_same_recipe(config, changed(earlier, same), folder)
    else:
        if node.is_main:
            shutil.rmtree(folder.path, ignore_errors=True)
            folder.path.mkdir()
        run_job(EVALUATE, config, folder, inputs.model_folder, node, inputs.data)
    return Untrained(sum(row.correct for _, row in read_rows(answers, EvalRow)) / samples, problems)
