"""MLPerf's arithmetic on the times of runs, and how far its result can be trusted."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from reasoning_grpo.runs.reading.log import Log

CONFIDENCE = 0.95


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


def uncertainty(minutes: Sequence[float], reference_samples: Sequence[float] = ()) -> float:
    """The factor by which their olympic mean may be off, either way: Student's interval on the logarithms.

    A few runs often agree by chance, so their variance is raised to that pooled with the reference runs'.
    """
    from scipy.special import stdtrit  # slow to import

    sets = [[math.log(value) for value in values] for values in (minutes, reference_samples) if values]
    freedom = sum(len(one) - 1 for one in sets)
    pooled = sum((len(one) - 1) * variance(one) for one in sets) / freedom
    trimming = 1 + 0.5 / len(minutes)  # an olympic mean varies more than a plain one
    error = trimming * math.sqrt(max(variance(sets[0]), pooled) / len(minutes))
    return math.exp(stdtrit(freedom, (1 + CONFIDENCE) / 2) * error)
