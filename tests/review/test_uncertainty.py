"""Intervals and ties mean what they say, in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.run_sets import minutes_to_target, olympic_mean
from reasoning_grpo.tools.review.scoring.uncertainty import confidence_interval, is_significantly_slower
from tests.processes import ROOT

SUBMISSIONS = 400  # so a rate of 5% has a standard error of 1.1%


def log_normal(random, shape):
    return random.lognormal(0, 0.1, shape)


def measured(random, shape):
    """Resample the second release's reference runs, whose early first evaluation lets them vary by 32%."""
    logs = sorted((ROOT / "tests/stored/release_2/rcp_logs").glob("result_*.txt"))
    return random.choice([minutes_to_target(read_log(path)) for path in logs], shape)


def interval(minutes):
    return confidence_interval(minutes, around=olympic_mean(minutes))


@pytest.mark.parametrize("runs", [3, 5, 10])
@pytest.mark.parametrize("times", [log_normal, measured])
def test_the_interval_covers_the_score_of_many_more_runs(times, runs):
    random = np.random.default_rng(runs)
    true_score = np.mean([olympic_mean(minutes) for minutes in times(random, (5000, runs))])
    intervals = map(interval, times(random, (SUBMISSIONS, runs)))
    assert 0.93 <= np.mean([low <= true_score <= high for low, high in intervals]) <= 0.98


@pytest.mark.parametrize("runs", [3, 5, 10])
def test_equal_systems_tie_and_a_slower_one_is_told_apart(runs):
    pairs = log_normal(np.random.default_rng(runs), (SUBMISSIONS, 2, runs))
    assert np.mean([is_significantly_slower(first, second) for first, second in pairs]) <= 0.05
    assert runs < 5 or np.mean([is_significantly_slower(1.3 * first, second) for first, second in pairs]) >= 0.8


def test_a_reviewer_gets_the_same_from_scipy():
    minutes, rival = np.array([10.0, 11.0, 12.5, 10.4]), np.array([9.0, 9.1, 9.3])
    assert interval(minutes) == pytest.approx(np.exp(stats.ttest_1samp(np.log(minutes), 0).confidence_interval()))
    for factor in np.linspace(0.8, 1.2, 41):
        welch = stats.ttest_ind(np.log(factor * minutes), np.log(rival), equal_var=False)
        assert is_significantly_slower(factor * minutes, rival) == (welch.statistic > 0 and welch.pvalue < 0.05)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_runs_that_do_not_vary():
    assert interval([2, 2, 2]) == pytest.approx((2, 2))
    assert (is_significantly_slower([2] * 3, [2] * 3), is_significantly_slower([3] * 3, [2] * 3)) == (False, True)


def test_the_interval_always_holds_the_score():
    skewed = [1.0] * 50 + [100.0] * 50
    assert interval(skewed)[1] == olympic_mean(skewed)
