"""Try system keys on a few steps of fixed work. Each trial starts new ranks."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.errors import BenchmarkError, Interrupted, RunFailed
from reasoning_grpo.models.weight_files import ReadRows
from reasoning_grpo.runtime.launch.host import require_host
from reasoning_grpo.runtime.launch.jobs import job_folder, run_job
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.output.metrics import Metrics
from reasoning_grpo.tools.bench.fixed_work import fixed_config
from reasoning_grpo.tools.bench.gradient import SKETCH, relative_error
from reasoning_grpo.tools.bench.measurement import MEASURE

Changes = dict[str, Any]
OUT_OF_TIME = "The time budget ran out."


@dataclass(frozen=True)
class Trial:
    changes: Changes
    step_seconds: list[float] = field(default_factory=list)
    means: Metrics = field(default_factory=dict)
    failure: str | None = None


class Trials:
    def __init__(self, config: Config, model_folder: Path, read: ReadRows, steps: int) -> None:
        self._config = changed(fixed_config(config, steps), {"system.profile_steps": (), "system.trackers": ()})
        self._model_folder, self._read = model_folder, read

    def run(self, changes: Changes, seconds_left: float) -> Trial:
        try:
            with _time_limit(seconds_left):
                measured = self._run_job(MEASURE, changes)
        except Interrupted:
            raise
        except BenchmarkError as error:
            return Trial(changes, failure=f"{error.cause} {error.fix}".rstrip())
        return Trial(changes, [step["step_seconds"] for step in measured.steps], measured.means())

    def gradient_difference(self, reference: Changes, candidate: Changes) -> tuple[float, float]:
        """Return the relative difference between one batch's two gradients, and the most that rounding explains."""
        (expected, first), (actual, second) = (self._run_job(SKETCH, changes) for changes in (reference, candidate))
        return relative_error(actual, expected), max(ROUNDING[first].gradient, ROUNDING[second].gradient)

    def _run_job(self, task: str, changes: Changes) -> Any:
        config = changed(self._config, changes)
        require_host(config.system)
        with job_folder(config, Node()) as folder:
            return run_job(task, config, folder, self._model_folder, Node(), self._read)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise RunFailed(OUT_OF_TIME)

    if seconds <= 0:
        expire()
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
