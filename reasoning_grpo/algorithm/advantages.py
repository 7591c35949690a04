"""How much better each chosen completion did than the others of its group."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, get_args

Baseline = Literal["group", "leave_one_out"]
MIN_STD = 1e-6


def group_advantages(rewards: Sequence[float], baseline: Baseline = "group", normalize: bool = True) -> list[float]:
    """Each reward less the mean of the group, or of the others, over the group's sample deviation."""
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
