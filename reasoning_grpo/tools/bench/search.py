"""The tuner's search: try one key at a time on new ranks, and keep only a gain that exceeds the noise."""

import json
import math
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.errors import BenchmarkError, Interrupted, RunFailed
from reasoning_grpo.launch.host import require_host
from reasoning_grpo.launch.jobs import job_folder, run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.weight_files import ReadRows
from reasoning_grpo.output.metrics import Metrics
from reasoning_grpo.tools.bench.choices import Choices, with_legal_schedule
from reasoning_grpo.tools.bench.fixed_work import fixed_config
from reasoning_grpo.tools.bench.gradient import SKETCH, relative_error
from reasoning_grpo.tools.bench.measurement import MEASURE

Changes = dict[str, Any]
OUT_OF_TIME = "The time budget ran out."
LEAST_NOISE = 0.03
CONFIDENCE = 0.95  # one-sided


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


class Search:
    def __init__(self, config: Config, trials: Trials, deadline: float) -> None:
        self._config, self._trials, self._deadline = config, trials, deadline
        self.noise, self.is_complete = LEAST_NOISE, True
        self.best = self._run({})
        self.results = [self.best]
        if not self.best.failure and not (again := self._run({}, "again, to measure the noise")).failure:
            self.noise = launch_noise(self.best.step_seconds, again.step_seconds)
            self.best = self.results[0] = min(self.best, again, key=lambda trial: sum(trial.step_seconds))

    def best_of(self, choices: Choices) -> Trial:
        given = self._config.values()
        for key, values in choices.items():
            for value in values:
                wanted = with_legal_schedule(self._config, self.best.changes | {key: value}, key)
                changes = {name: setting for name, setting in wanted.items() if setting != given.get(name)}
                if all(changes != result.changes for result in self.results):
                    self._challenge(changes)
        return self.best

    def _challenge(self, changes: Changes) -> None:
        trial = self._run(changes)
        self.results.append(trial)
        if self.best.failure:
            self.best = self.best if trial.failure else trial
        # Among many trials one is lucky, so a winner must win again.
        elif self._wins(trial) and self._wins(self._run(changes, "again, to confirm its gain")):
            self.best = trial

    def _wins(self, trial: Trial) -> bool:
        return not trial.failure and is_faster(trial.step_seconds, self.best.step_seconds, self.noise)

    def _run(self, changes: Changes, why: str = "") -> Trial:
        print(f"Trying {describe(changes)} {why}".rstrip(), file=sys.stderr, flush=True)
        trial = self._trials.run(changes, self._deadline - time.monotonic())
        self.is_complete &= OUT_OF_TIME not in (trial.failure or "")
        return trial


def describe(changes: Changes) -> str:
    texts = {key: json.dumps(value).strip('"') for key, value in changes.items()}
    return " ".join(f"{key}={text}" for key, text in texts.items()) or "as given"


def launch_noise(first: Sequence[float], again: Sequence[float]) -> float:
    """Return the difference between two launches of the same settings, as a log ratio of their times."""
    return max(LEAST_NOISE, abs(math.log(sum(first) / sum(again))))


def is_faster(challenger: Sequence[float], incumbent: Sequence[float], noise: float) -> bool:
    """Compare two trials' step times with a paired t test, since step n is the same work in both."""
    gains = [math.log(old / new) for new, old in zip(challenger, incumbent, strict=True)]
    margin = 0.0
    if len(gains) > 1:
        margin = stdtrit(len(gains) - 1, CONFIDENCE) * stdev(gains) / math.sqrt(len(gains))
    return fmean(gains) - margin > noise
