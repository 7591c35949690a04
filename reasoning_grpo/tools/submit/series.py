"""Make a series of runs, such as a submission. A finished run is kept, and any other is made from its start."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from reasoning_grpo.algorithm.seeds import SeedPlan
from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.errors import BadInput, Interrupted, RunFailed
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.inputs import Inputs, resolved
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.launch.starting import InSeries, run
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.tools.review.run_sets import attempt_folder, interrupted_attempts
from reasoning_grpo.tools.submit.conclusion import conclude

Turn = Callable[[Path], AbstractContextManager[bool]]  # whether a run is this process's to make


@dataclass(frozen=True)
class PlannedRun:
    config: Config
    folder: RunFolder
    seed_plan: SeedPlan | None = None
    is_open_ended: bool = False
    clears_caches: bool = False


def require_same_work(planned: PlannedRun, inputs: Inputs) -> None:
    for attempt in (planned.folder, *interrupted_attempts(planned.folder)):
        if attempt.is_set_up:
            if (rules := resuming.first_rules(attempt)) != RULES_VERSION:
                cause = f"{attempt.path} was made under rules version {rules}, and cannot be joined by later runs."
                raise BadInput(cause, "Finish it with the release that began it, or start again in another output_dir.")
            earlier = resuming.earlier_config(attempt)
            resuming.require_same_recipe(resolved(changed(planned.config, {"seed": earlier.seed})), earlier, attempt)
            resuming.require_same_data(inputs.data, attempt)


def make_runs(
    runs: Sequence[PlannedRun], filename: str, node: Node, advice: str, turn: Turn = lambda path: nullcontext(True)
) -> Iterator[RunFolder]:
    """Yield each run's folder on node 0 once it has finished. `advice` says how to continue after a fault."""
    is_estimated = False
    for number, planned in enumerate(runs, 1):
        config = changed(planned.config, {"output_dir": str(planned.folder.path), "resume": False})
        if not node.is_main:
            if not resuming.has_finished(planned.folder):
                run(config, filename, node.for_job(number), conclude, InSeries(clears_caches=planned.clears_caches))
            continue
        with turn(planned.folder.path) as is_ours:
            if not is_ours:
                continue
            name = f"Run {planned.folder.path.name.removeprefix('run_')} ({number} of {len(runs)})"
            if resuming.has_finished(planned.folder):
                print(f"{name} had finished, and is kept", flush=True)
            else:
                print(f"\n{name}, at batch {config.samples_per_step}", flush=True)
                began = time.monotonic()
                _make_run(config, filename, planned, node.for_job(number), advice)
                if not is_estimated:
                    _estimate(runs, time.monotonic() - began)
                is_estimated = True
        yield planned.folder


def _make_run(config: Config, filename: str, planned: PlannedRun, node: Node, advice: str) -> None:
    """Run from the start, since a resumed run has no time to target. Keep the seed, so that aborting gains nothing."""
    folder, attempts = planned.folder, interrupted_attempts(planned.folder)
    if folder.path.exists() and not folder.is_set_up:  # as on a full disk: no rank began, so it was no attempt
        shutil.rmtree(folder.path)
    if folder.path.exists():
        attempts.append(attempt_folder(folder, len(attempts) + 1))
        attempts[-1].path.parent.mkdir(exist_ok=True)
        folder.path.rename(attempts[-1].path)
        print(f"It was interrupted, and starts again. That attempt stays in {attempts[-1].path}.", flush=True)
    earlier_seeds = (resuming.earlier_config(attempt).seed for attempt in attempts if attempt.is_set_up)
    seed = planned.seed_plan.seed if planned.seed_plan else next(earlier_seeds, None)
    try:
        run(
            changed(config, {"seed": seed}),
            filename,
            node,
            partial(conclude, is_open_ended=planned.is_open_ended),
            InSeries(len(attempts), planned.seed_plan, planned.clears_caches),
        )
    except RunFailed as error:
        if isinstance(error, Interrupted):
            error.fix = ""  # a run of a series is never resumed by itself
        error.add_detail(advice)
        raise


def _estimate(runs: Sequence[PlannedRun], seconds: float) -> None:
    if left := sum(not resuming.has_finished(planned.folder) for planned in runs):
        minutes = left * seconds / 60
        estimate = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.1f} hours"
        print(f"Estimate: at this run's pace, the other {left} runs take about {estimate}.", flush=True)
