"""Whether one trial is faster than another by more than chance."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

LEAST_NOISE = 0.03
# Student's t for 95% on one side, by degrees of freedom. Past the table it stays a little too strict.
T_95 = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86, 1.83, 1.81)


def launch_noise(first: Sequence[float], again: Sequence[float]) -> float:
    """How far two launches of the same settings lie apart, as the logarithm of a ratio."""
    return max(LEAST_NOISE, abs(math.log(sum(first) / sum(again))))


def is_faster(challenger: Sequence[float], holder: Sequence[float], noise: float) -> bool:
    """Both are seconds by step. Step n is the same work in both, so the steps are compared in pairs."""
    gains = [math.log(theirs / ours) for ours, theirs in zip(challenger, holder, strict=True)]
    doubt = T_95[min(len(gains) - 2, len(T_95) - 1)] * stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0
    return fmean(gains) - doubt > noise
