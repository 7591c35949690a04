"""Engines that follow the sampling rule: every token is confirmed, and a few outliers accuse nobody."""

from types import SimpleNamespace

import pytest
import torch

from reasoning_grpo.algorithm.sampling import request_states, sample_tokens
from reasoning_grpo.config import load_config
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.records import Completion, Sample, SampleId
from reasoning_grpo.tools.review.replay.claims import StepClaim
from reasoning_grpo.tools.review.replay.drift import OUTLIER_SHARE, Drift, Outliers
from reasoning_grpo.tools.review.replay.recorded import Recorded
from reasoning_grpo.tools.review.replay.scoring import TAILS, Draws, Tally, measure_draws, seeded_shortfalls
from reasoning_grpo.tools.review.replay.verdicts import StepVerdict
from tests.replay import forgeries

VOCABULARY, LENGTH, COMPLETIONS = 50, 200, 100
CLAIM = StepClaim(step=1, grad_norm=0, tokens=0, is_evaluated=False, draw_rule="gumbel", speculates=False)
ROUNDING_NOISE = {"fp32": 1e-6, "bfloat16": 0.02}
CHEATS = [forgeries.BetterOfTwo, forgeries.WritingIn, forgeries.SlightlyCool, forgeries.TopP, forgeries.OneSeed]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("forger", CHEATS)
def test_replay_names_the_step_at_which_the_draws_change(make_run, verdict, monkeypatch, forger, precision):
    monkeypatch.setenv("FORGE_FROM_STEP", "3")
    settings = [f"system.precision={precision}", "selection.min_candidates=null", "eval.first_samples=999"]
    step, rules = verdict(make_run(*settings, forger=forger))
    assert (step, bool(rules & {"seeded_draw", "seeded_share"})) == (3, True), rules


def synthetic_step(number, noise, outliers=0, alter=lambda logits: logits):
    """Return what a replay measures of an engine whose logits are off by `noise`, and by 10 nats at some tokens."""
    generator, tokens = torch.Generator().manual_seed(number), LENGTH * COMPLETIONS
    logits = 2 * torch.randn(tokens, VOCABULARY, generator=generator)
    engine_logits = logits + noise * torch.randn(logits.shape, generator=generator)
    engine_logits[torch.arange(outliers) * 7 * LENGTH, 0] += 15
    rows, seeds = torch.arange(tokens), torch.full([tokens], number)
    targets = sample_tokens(alter(engine_logits), seeds, rows, 1.0)
    shortfalls = seeded_shortfalls(1.0, request_states(seeds, rows), logits, rows, targets)
    values = measure_draws(1.0, counts := torch.zeros(2, len(TAILS) + VOCABULARY), logits, rows, targets)
    columns = (list(column.split(LENGTH)) for column in (*values[:, :3].T, shortfalls))
    draws = Draws(*columns, Tally(counts.double(), values[:, 3:].double().sum(0)))
    logged = engine_logits.log_softmax(-1)[rows, targets].split(LENGTH)
    samples = [
        Sample([], Completion([], part.tolist(), True), id=SampleId(number, 0, at)) for at, part in enumerate(logged)
    ]
    return draws, Recorded(samples=samples, lines=list(range(COMPLETIONS)))


def judged(steps, precision, run_steps=10):
    drift, findings = Drift(Outliers(OUTLIER_SHARE, run_steps * LENGTH * COMPLETIONS)), []
    for draws, recorded in steps:
        verdict = StepVerdict(load_config("puzzle"), CLAIM, ROUNDING[precision], drift, has_experts=False)
        verdict.check_draws(draws, CLAIM, recorded)
        verdict.check_mismatch(recorded)
        findings += verdict.findings
        drift.end_step(verdict.levels)
    return SimpleNamespace(rules={finding.rule for finding in findings}, outliers=drift.outliers.used)


@pytest.mark.parametrize("precision", ROUNDING)
def test_a_few_outliers_among_200000_tokens_fail_nobody_but_many_do(precision):
    noise = ROUNDING_NOISE[precision]
    few = judged(
        (synthetic_step(number, noise, outliers={0: 3, 6: 2}.get(number, 0)) for number in range(10)), precision
    )
    assert (few.rules, few.outliers) == (set(), 5)
    assert "seeded_draw" in judged([synthetic_step(0, noise, outliers=14)], precision).rules


@pytest.mark.parametrize("noise", [0.02, 0.2, 1.0, 3.0])
def test_no_difference_of_the_logits_looks_like_other_draws(noise):
    assert not judged([synthetic_step(0, noise)], "bfloat16").rules & {"seeded_draw", "seeded_share"}


def test_many_small_misses_are_seen():
    rules = judged([synthetic_step(0, 0.02, alter=lambda logits: logits / 0.96)], "bfloat16").rules
    assert rules == {"seeded_share"}


@pytest.mark.parametrize(
    ("places", "passes"),
    [
        ([(number, 5) for number in range(5)], True),
        ([(number, 5) for number in range(11)], False),
        ([(0, token) for token in range(5)], False),
    ],
    ids=["a few", "too many", "a few in one completion"],
)
def test_a_greedy_evaluation_of_200000_tokens_may_have_isolated_outliers(places, passes):
    shortfalls = torch.zeros(1000, LENGTH)
    shortfalls[tuple(zip(*places, strict=True))] = 10
    verdict = StepVerdict(load_config("tiny"), CLAIM, ROUNDING["bfloat16"], Drift(Outliers(OUTLIER_SHARE, 0)), False)
    verdict.check_greedy(list(shortfalls), Recorded(lines=list(range(1000))))
    assert (not verdict.findings) == passes
