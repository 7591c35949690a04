"""Compute confidence intervals and significance tests. Times are taken as logs, since their noise is a factor."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.95


def confidence_interval(minutes: Sequence[float], around: float) -> tuple[float, float]:
    """Return Student's t interval for the geometric mean of the times, widened if it misses the score `around`."""
    log_times = [math.log(time) for time in minutes]
    middle, margin = fmean(log_times), t_margin([log_times], 1 - CONFIDENCE)
    return min(math.exp(middle - margin), around), max(math.exp(middle + margin), around)


def is_significantly_slower(minutes: Sequence[float], rival_minutes: Sequence[float]) -> bool:
    """Compare two sets of times with a two-sided Welch's t-test on their logs."""
    ours, theirs = ([math.log(time) for time in times] for times in (minutes, rival_minutes))
    return fmean(ours) - fmean(theirs) > t_margin([ours, theirs], 1 - CONFIDENCE)


def t_margin(groups: Sequence[Sequence[float]], risk: float, least_deviation: float = 1e-30) -> float:
    """Return half of the t interval: Student's for the mean of one group, or Welch's for the difference of two."""
    from scipy import stats  # slow to import

    variances = [(max(stdev(group), least_deviation) ** 2 / len(group), len(group) - 1) for group in groups]
    total = sum(variance for variance, _ in variances)
    freedom = total**2 / sum(variance**2 / degrees for variance, degrees in variances)
    return float(stats.t.ppf(1 - risk / 2, freedom)) * math.sqrt(total)
