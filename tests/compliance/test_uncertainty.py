"""Intervals and ties, in seeded simulations from real reference runs."""

import random

import pytest

from perf.simulate_scores import read_runs, simulate
from reasoning_grpo.tools.review import uncertainty
from reasoning_grpo.tools.review.run_sets import olympic_mean
from reasoning_grpo.tools.review.uncertainty import interval_factor, score_errors
from tests.processes import ROOT

# Those of the second release vary by 32% in their samples, and today's hardly at all.
REFERENCES = {"early evaluations": ROOT / "tests/stored/release_2/rcp_logs", "late": ROOT / "rcp_logs/tiny/gbs32"}
TIMED = REFERENCES["early evaluations"]  # today's shared their cores with other work, as no submission would


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr(uncertainty, "DRAWS", 1000)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [3, 5, 10])
@pytest.mark.parametrize("references", REFERENCES)
def test_intervals_and_ties_mean_what_they_say(references, runs):
    rates = simulate(read_runs(REFERENCES[references]), read_runs(TIMED), runs, submissions=600)
    assert 0.93 <= rates["the interval holds the true score"] <= 0.97
    assert max(rate for name, rate in rates.items() if name.startswith("equal")) <= 0.05
    assert runs < 10 or rates["1.3 times slower is told apart"] >= 0.8


@pytest.mark.parametrize("runs", [3, 5, 10])
def test_without_references_the_interval_rests_on_the_runs_alone(runs):
    noise = random.Random(runs)
    sets = [[noise.lognormvariate(0, 0.1) for _ in range(runs)] for _ in range(1000)]
    held = sum(max(olympic_mean(one), 1 / olympic_mean(one)) <= interval_factor(score_errors(one)) for one in sets)
    assert 930 <= held <= 970


def test_runs_that_agree_by_chance_still_get_the_references_spread():
    assert interval_factor(score_errors([2, 2, 2])) == 1
    assert interval_factor(score_errors([2, 2, 2], [300] * 3, [200, 300, 400] * 7, 300)) > 1.3


def test_runs_that_vary_where_the_references_do_not_get_their_own_spread():
    assert interval_factor(score_errors([1, 1, 1], [100] * 3, [100] * 20, 100)) == pytest.approx(1)
    assert interval_factor(score_errors([1, 2, 2], [100, 200, 200], [100] * 6, 100)) > 1.3
