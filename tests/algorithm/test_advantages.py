import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo import group_advantages

BASELINES = ["group", "leave_one_out"]


def test_values_computed_by_hand():
    rewards = [1, 0, 0, 0]  # mean 1/4, sample deviation 1/2
    assert group_advantages(rewards) == [1.5, -0.5, -0.5, -0.5]
    assert group_advantages(rewards, normalize=False) == [0.75, -0.25, -0.25, -0.25]
    assert group_advantages(rewards, "leave_one_out", normalize=False) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("reward", [0, 1, 0.35, 0.1])
def test_a_constant_group_has_exactly_no_advantage(baseline, reward):
    for size in range(2, 20):
        assert group_advantages([reward] * size, baseline) == [0] * size


@pytest.mark.parametrize("baseline", BASELINES)
def test_seven_against_one_stays_bounded(baseline):
    assert 2 < max(map(abs, group_advantages([0.35] * 7 + [1], baseline))) < 3


@given(st.lists(st.floats(-5, 5), min_size=2, max_size=12), st.sampled_from(BASELINES), st.randoms())
def test_order_changes_no_advantage(rewards, baseline, rng):
    order = rng.sample(range(len(rewards)), len(rewards))
    advantages = group_advantages(rewards, baseline)
    assert group_advantages([rewards[i] for i in order], baseline) == [advantages[i] for i in order]


@pytest.mark.parametrize(
    ("arguments", "message"), [(([1],), "at least 2"), (([0, float("inf")],), "finite"), (([0, 1], "x"), "baseline")]
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        group_advantages(*arguments)
