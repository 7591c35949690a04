"""Trying system keys on a few steps of fixed work each, in ranks of their own."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.distributed.phases import Phase
from reasoning_grpo.errors import BenchmarkError, Interrupted, RunFailed
from reasoning_grpo.launch.host import require_host
from reasoning_grpo.launch.inputs import Inputs, launch
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.tuning.fixed_work import fixed_config
from reasoning_grpo.tuning.measurement import Step, measure

Changes = dict[str, Any]
PHASES = [phase for phase in get_args(Phase) if phase != "evaluation"]


@dataclass(frozen=True)
class Trial:
    changes: Changes
    by_step: list[float] = field(default_factory=list)  # seconds
    means: Step = field(default_factory=dict)
    failure: str | None = None


class Trials:
    def __init__(self, config: Config, model_folder: Path, steps: int, scratch: Path) -> None:
        self._config = changed(fixed_config(config, steps), {"system.profile_steps": (), "system.trackers": ()})
        self._model_folder = model_folder
        self._scratch = scratch
        self._count = 0

    def run(self, changes: Changes, seconds_left: float) -> Trial:
        self._count += 1
        folder = RunFolder.create(str(self._scratch / f"trial-{self._count}"), "")
        try:
            with _time_limit(seconds_left):
                config = changed(self._config, changes)
                require_host(config.system)
                measured = measure(config, self._model_folder, folder)
        except Interrupted:
            raise
        except BenchmarkError as error:
            return Trial(changes, failure=f"{error.cause} {error.fix}".rstrip())
        return Trial(changes, [step["step_seconds"] for step in measured.steps], measured.means())

    def gradient_difference(self, reference: Changes, candidate: Changes) -> tuple[float, float]:
        """How far the two gradients of one batch lie apart, and how far rounding could put them."""
        folder = RunFolder.create(str(self._scratch / "gradients"), "")
        for task, changes in (("save_gradient", reference), ("compare_gradient", candidate)):
            config = changed(self._config, changes)
            trainers = {"system.ranks": config.system.training_ranks, "system.rollout_ranks": 0}
            config = changed(config, trainers | {"system.engine_tensor_parallel": 1})
            save_config(config, folder.config)
            launch(f"reasoning_grpo.tuning.gradient:{task}", config, folder, Inputs(self._model_folder, folder.data))
        result = json.loads((folder.path / "comparison.json").read_bytes())
        return result["difference"], result["tolerance"]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise RunFailed("The time budget ran out. Raise --minutes.")

    if seconds <= 0:
        expire()
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
