import itertools
import random
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo import select_candidates
from tests.miniature import read_rows

CASES = read_rows(Path(__file__).parents[1] / "cases" / "selection.jsonl")


def badness(rewards, subset, bounds):
    """Distance from the middle, then narrowness; None if the subset is not acceptable."""
    values = [Fraction(str(rewards[index])) for index in subset]
    low, high = (Fraction(str(bound)) for bound in bounds)
    mean = sum(values) / len(values)
    return (abs(mean - (low + high) / 2), min(values) - max(values)) if low < mean < high else None


def test_it_matches_or_beats_torchrl():
    for case in CASES:
        rewards, bounds, theirs = case["rewards"], case["bounds"], case["torchrl"]
        ours = select_candidates(rewards, case["group_size"], case["strategy"], bounds)
        if case["strategy"] != "balanced" or bounds is None:
            assert ours == theirs, case
        elif theirs is not None:
            assert badness(rewards, ours, bounds) <= badness(rewards, theirs, bounds), case
        else:
            assert ours is None or badness(rewards, ours, bounds), case


@given(
    st.sampled_from([[0, 1], [-1, 0.35], [0, 0.1, 0.25, 0.7, 1], [n / 97 for n in range(98)]]).flatmap(
        lambda values: st.lists(st.sampled_from(values), min_size=1, max_size=9)
    ),
    st.sampled_from([(0, 1), (0.1, 0.9), (0.5, 1), (0.25, 0.3), (-1, 0.2)]),
    st.data(),
)
def test_balanced_is_the_best_of_all_subsets(rewards, bounds, data):
    size = data.draw(st.integers(1, len(rewards)))
    scores = [badness(rewards, subset, bounds) for subset in itertools.combinations(range(len(rewards)), size)]
    best = min(filter(None, scores), default=None)
    chosen = select_candidates(rewards, size, "balanced", bounds)
    if best is None:
        assert chosen is None
    else:
        assert len(set(chosen)) == size
        assert badness(rewards, chosen, bounds) == best


@pytest.mark.parametrize(("ones", "expected"), [(3, 3), (50_000, 256), (99_999, 511)])
def test_two_valued_pools_are_exact_at_any_size(ones, expected):
    rewards = [1.0] * ones + [0.0] * (100_000 - ones)
    random.Random(0).shuffle(rewards)
    chosen = select_candidates(rewards, 512, bounds=(0, 1))
    assert len(set(chosen)) == 512
    assert sum(rewards[index] for index in chosen) == expected


def test_a_large_pool_of_real_rewards_comes_close_to_the_middle():
    rng = random.Random(0)
    rewards = [rng.random() for _ in range(40)]
    chosen = select_candidates(rewards, 10, bounds=(0.2, 0.5))
    assert len(set(chosen)) == 10
    assert badness(rewards, chosen, (0.2, 0.5))[0] < 1e-3


@pytest.mark.parametrize("strategy", ["first", "uniform", "balanced"])
@pytest.mark.parametrize("ones", [1, 9])
def test_bounds_are_exclusive_as_written(strategy, ones):
    assert select_candidates([1] * ones + [0] * (10 - ones), 10, strategy, (0.1, 0.9)) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], 3), "group_size"),
        (([0, 1], 0), "group_size"),
        (([0, float("nan")], 2), "finite"),
        (([0, 1], 2, "best"), "strategy"),
        (([0, 1], 2, "first", (1, 0)), "bounds"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        select_candidates(*arguments)
