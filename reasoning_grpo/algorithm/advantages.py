"""Group-relative advantages: how much better each completion did than the others for the same problem."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, get_args

Baseline = Literal["group", "leave_one_out"]
MIN_STD = 1e-6


def group_advantages(rewards: Sequence[float], baseline: Baseline = "group", normalize: bool = True) -> list[float]:
    """Return (reward − mean) / standard deviation for each of one group's rewards.

    This is GRPO's advantage (Shao et al. 2024, arXiv:2402.03300). `leave_one_out` takes the mean of the other rewards,
    as RLOO does (Ahmadian et al. 2024, arXiv:2402.14740). `normalize=False` leaves out the division, as Dr. GRPO does
    (Liu et al. 2025, arXiv:2503.20783). The standard deviation is the sample's, with n − 1.
    """
    if baseline not in get_args(Baseline):
        raise ValueError(f"baseline must be one of {', '.join(get_args(Baseline))}, not {baseline!r}")
    values = [float(reward) for reward in rewards]
    if len(values) < 2:
        raise ValueError("a group needs at least 2 rewards to compare")
    if not all(map(math.isfinite, values)):
        raise ValueError("rewards must be finite")

    # `statistics` computes exactly, so a constant group leaves no residue for the division to magnify.
    mean = statistics.mean(values)
    scale = len(values) / (len(values) - 1) if baseline == "leave_one_out" else 1.0
    if normalize:
        # Always the whole group's deviation: that of "the others" is 0 for a lone success.
        scale /= max(statistics.stdev(values), MIN_STD)
    return [(value - mean) * scale for value in values]
