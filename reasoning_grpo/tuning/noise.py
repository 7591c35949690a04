"""Whether one trial is faster than another by more than chance."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit

LEAST_NOISE = 0.03
CONFIDENCE = 0.95  # on one side


def launch_noise(first: Sequence[float], again: Sequence[float]) -> float:
    """How far two launches of the same settings lie apart, as the logarithm of a ratio."""
    return max(LEAST_NOISE, abs(math.log(sum(first) / sum(again))))


def is_faster(challenger: Sequence[float], holder: Sequence[float], noise: float) -> bool:
    """Both are seconds by step. Step n is the same work in both, so the steps are compared in pairs."""
    gains = [math.log(theirs / ours) for ours, theirs in zip(challenger, holder, strict=True)]
    doubt = 0.0
    if len(gains) > 1:
        doubt = stdtrit(len(gains) - 1, CONFIDENCE) * stdev(gains) / math.sqrt(len(gains))
    return fmean(gains) - doubt > noise
