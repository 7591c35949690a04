"""Candidate selection: which of a problem's completions to train on."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Literal, get_args

Strategy = Literal["first", "uniform", "balanced"]
Subset = tuple[int, ...]

# With more than two reward values, `balanced` is exact for pools with this many subsets or
# fewer, and for larger pools whose rewards reach at most MAX_SUMS different sums.
MAX_EXACT_SUBSETS = 100_000
MAX_SUMS = 2_000


def select_candidates(
    rewards: Sequence[float], group_size: int, strategy: Strategy = "balanced", bounds: Sequence[float] | None = None
) -> list[int] | None:
    """Choose `group_size` candidates whose mean reward lies strictly inside `bounds`.

    Returns their indices, or None if the strategy finds no such subset. With rewards of 0 or 1, bounds of (0, 1)
    filter out the groups that are all right or all wrong, which have no advantage.

    - `first` takes the first candidates.
    - `uniform` takes candidates that are evenly spaced in the order of their rewards.
    - `balanced` takes the subset whose mean is nearest the middle of the bounds, and then the one with the widest range
      of rewards. Without bounds it equals `uniform`.
    """
    if strategy not in get_args(Strategy):
        raise ValueError(f"strategy must be one of {', '.join(get_args(Strategy))}, not {strategy!r}")
    if not 1 <= group_size <= len(rewards):
        raise ValueError(f"group_size must be from 1 to the {len(rewards)} rewards given, not {group_size}")
    if not all(map(math.isfinite, rewards)):
        raise ValueError("rewards must be finite")
    if bounds is not None and not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
        raise ValueError(f"bounds must be (low, high), finite and with low < high, not {bounds}")

    ranked = sorted(range(len(rewards)), key=lambda index: rewards[index])
    if strategy == "first" or len(rewards) == group_size:
        chosen = list(range(group_size))
    else:
        gaps = max(group_size - 1, 1)
        chosen = [ranked[round(slot * (len(ranked) - 1) / gaps)] for slot in range(group_size)]
    if bounds is None:
        return chosen

    *values, low, high = _as_integers([*rewards, *bounds])
    low, high = low * group_size, high * group_size
    if strategy != "balanced":
        return chosen if low < sum(values[index] for index in chosen) < high else None

    contenders = _two_valued_subsets if len(set(values)) <= 2 else _widest_subsets
    best = min(
        (
            (abs(2 * total - low - high), values[subset[0]] - values[subset[-1]], subset)
            for total, subset in contenders(values, ranked, group_size)
            if low < total < high
        ),
        default=None,
    )
    return None if best is None else sorted(best[-1])


def _as_integers(numbers: list[float]) -> list[int]:
    """Scale the decimals as written to integers, so that a mean of 9/10 equals a bound of 0.9."""
    exact = {number: Fraction(str(float(number))) for number in set(numbers)}
    scale = math.lcm(*(value.denominator for value in exact.values()))
    return [int(exact[number] * scale) for number in numbers]


def _two_valued_subsets(values: list[int], ranked: list[int], size: int) -> Iterator[tuple[int, Subset]]:
    """Yield (sum, subset). Only the number of high rewards matters, so there are at most size + 1 to compare."""
    low, high = values[ranked[0]], values[ranked[-1]]
    lows, highs = ranked[: values.count(low)], ranked[values.count(low) :]
    for count in range(max(0, size - len(lows)), min(size, len(highs)) + 1):
        yield (size - count) * low + count * high, (*lows[: size - count], *highs[:count])


def _widest_subsets(values: list[int], ranked: list[int], size: int) -> Iterator[tuple[int, Subset]]:
    """Yield (sum, subset): for each reachable sum and largest reward, the subset with the smallest lowest reward."""
    limit = MAX_EXACT_SUBSETS if math.comb(len(values), size) <= MAX_EXACT_SUBSETS else MAX_SUMS
    by_count: list[dict[int, Subset]] = [{0: ()}, *({} for _ in range(size - 1))]
    for seen, index in enumerate(ranked):
        for total, subset in by_count[-1].items():
            yield total + values[index], (*subset, index)
        too_few = max(0, size - (len(ranked) - seen) - 1)
        for count in range(size - 2, too_few - 1, -1):
            longer = by_count[count + 1]
            for total, subset in by_count[count].items():
                grown, rival = (*subset, index), longer.get(total + values[index])
                if rival is None or values[grown[0]] < values[rival[0]]:
                    longer[total + values[index]] = grown
            if len(longer) > limit:
                sums = sorted(longer)
                by_count[count + 1] = {total: longer[total] for total in (*sums[::2], sums[-1])}
