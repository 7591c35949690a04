"""Compute confidence intervals and significance tests on times to target.

Both work on log times, because run-to-run noise is multiplicative. SciPy is imported late, since that takes a second.
"""

from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95


def confidence_interval(minutes: Sequence[float], around: float) -> tuple[float, float]:
    """Return Student's t interval for the geometric mean of the times, widened if it misses the score `around`."""
    from scipy import stats

    log_times = np.log(minutes)
    # Scaled here, since SciPy gives NaN for a scale of 0.
    quantiles = np.array(stats.t.interval(CONFIDENCE, df=len(minutes) - 1))
    low, high = np.exp(log_times.mean() + quantiles * stats.sem(log_times))
    return min(float(low), around), max(float(high), around)


def is_significantly_slower(minutes: Sequence[float], rival_minutes: Sequence[float]) -> bool:
    """Compare two sets of times with a two-sided Welch's t-test on their logs."""
    from scipy import stats

    # From summary statistics, since ttest_ind warns when all the runs of a set took the same time.
    summaries = [(times.mean(), times.std(ddof=1), len(times)) for times in map(np.log, (minutes, rival_minutes))]
    result = stats.ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=False)
    return bool(result.statistic > 0 and result.pvalue < 1 - CONFIDENCE)
