"""MLPerf's arithmetic on the times of runs."""

import math
from collections.abc import Sequence
from statistics import fmean

from reasoning_grpo.runs.reading.log import Log


def olympic_mean(values: Sequence[float]) -> float:
    """Without the lowest and the highest. It is infinite if two are."""
    return fmean(sorted(values)[1:-1])


def minutes_to_target(log: Log) -> float:
    """A run that missed the target, or was resumed, counts as the slowest."""
    timed = log.succeeded and not log.first("resumed_from_step")
    return log.seconds / 60 if timed and log.seconds else math.inf


def median_window(minutes: Sequence[float], scored: int) -> slice:
    """Of all stretches of `scored` runs in a row, the one with the median score. Of two, the slower."""

    def score(window: slice) -> float:
        return olympic_mean(minutes[window])

    windows = [slice(start, start + scored) for start in range(len(minutes) - scored + 1)]
    return sorted(windows, key=score)[len(windows) // 2]
