"""The tuner's search: one key at a time, keeping only a gain that exceeds the noise."""

import json
import math
import sys
import time
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit

from reasoning_grpo.config import Config
from reasoning_grpo.tools.bench.choices import Choices, with_legal_schedule
from reasoning_grpo.tools.bench.trials import OUT_OF_TIME, Changes, Trial, Trials

LEAST_NOISE = 0.03
CONFIDENCE = 0.95  # one-sided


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
