"""The tests of single tokens: by their seeds, and by statistics."""

import pytest
import torch

from reasoning_grpo.algorithm.sampling import request_states, sample_tokens
from reasoning_grpo.tools.review.records.recorded import Recorded
from reasoning_grpo.tools.review.records.steps import StepClaim
from reasoning_grpo.tools.review.replay.draws import (
    completion_p_value,
    count_p_values,
    follow_their_seeds,
    plausibility_findings,
    rank_bias_p_value,
    shortfall_findings,
)
from reasoning_grpo.tools.review.replay.limits import IMPLAUSIBLE, TokenLimits
from reasoning_grpo.tools.review.replay.scoring import TAILS, Draws, Tally, measure_draws, seeded_shortfalls
from tests.replay import forgeries

VOCABULARY, TOKENS, LENGTH = 400, 2000, 100
LIMITS = TokenLimits()
CHEATS = [forgeries.BetterOfTwo, forgeries.WritingIn, forgeries.TopP, forgeries.OneSeed]


@pytest.mark.slow
@pytest.mark.parametrize("forger", CHEATS)
def test_replay_names_the_step_at_which_the_draws_change(make_run, verdict, monkeypatch, forger):
    monkeypatch.setenv("FORGE_FROM_STEP", "3")
    settings = ["system.precision=bfloat16", "selection.min_candidates=null", "eval.first_samples=999"]
    step, rules = verdict(make_run(*settings, forger=forger, steps=3))
    assert (step, "seeded_draw" in rules) == (3, True), rules


@pytest.mark.slow
@pytest.mark.parametrize(("strays", "false_step"), [(1, None), (40, 7)])
def test_later_a_few_stray_completions_accuse_nobody(make_run, verdict, monkeypatch, strays, false_step):
    monkeypatch.setattr(forgeries.Straying, "replaced", slice(strays))
    settings = ["selection.min_candidates=null", "selection.candidates=32", "eval.first_samples=999"]
    assert verdict(make_run(*settings, forger=forgeries.Straying, steps=7))[0] == false_step


def long_tailed_logits(generator):
    """These are like a language model's."""
    return -1.4 * (torch.rand(TOKENS, VOCABULARY, generator=generator).argsort() + 1).log()


def synthetic_step(seed, noise, spikes=0, engine_seed=None):
    """Return what a replay measures of an engine whose logits are off by `noise`, and some rivals' by 3 nats."""
    generator = torch.Generator().manual_seed(seed)
    logits = long_tailed_logits(generator)
    engine_logits = logits + noise * torch.randn(logits.shape, generator=generator)
    spiked = torch.arange(spikes) * LENGTH
    engine_logits[spiked, logits[spiked].topk(2).indices[:, 1]] += 3
    rows, seeds = torch.arange(TOKENS), torch.full([TOKENS], seed)
    targets = sample_tokens(engine_logits, torch.full([TOKENS], engine_seed or seed), rows, 1.0)
    shortfalls = seeded_shortfalls(1.0, request_states(seeds, rows), logits, rows, targets)
    values = measure_draws(1.0, counts := torch.zeros(2, len(TAILS) + VOCABULARY), logits, rows, targets)
    columns = (list(column.split(LENGTH)) for column in (values[:, 0], values[:, 1], shortfalls))
    draws = Draws(*columns, Tally(counts.double(), values[:, 2:].double().sum(0)))
    return draws, Recorded(seed, 1.0, LENGTH, lines=list(range(TOKENS // LENGTH)))


@pytest.mark.slow
def test_200000_tokens_with_a_gpus_mismatch_and_outliers_fail_no_test():
    tally = Tally(torch.zeros(()), torch.zeros(()))
    for seed in range(100):
        draws, recorded = synthetic_step(seed, noise=0.1, spikes=5)
        tally += draws.tally
        assert not list(shortfall_findings(draws, recorded, LIMITS))
        assert not list(plausibility_findings(draws, tally, recorded, LIMITS))


@pytest.mark.parametrize("claimed", [False, True])
def test_tokens_show_their_seeds_whatever_the_log_claims(claimed):
    claim = StepClaim(step=1, grad_norm=0, is_evaluated=False, follows_rule=claimed, speculates=False)
    assert follow_their_seeds(*synthetic_step(1, noise=0.1), claim)
    other_numbers = synthetic_step(1, noise=0.1, engine_seed=2)
    assert follow_their_seeds(*other_numbers, claim) == claimed
    assert [finding.rule for finding in shortfall_findings(*other_numbers, LIMITS)] == ["seeded_draw"]


def test_only_a_shallow_model_has_tighter_limits_before_drift():
    assert LIMITS.before_drift(layers=24, entropy=0.1) == LIMITS
    assert LIMITS.before_drift(layers=3, entropy=0.14).logprob_gap < LIMITS.logprob_gap / 50


def measured(seed, alter=lambda logits: logits):
    """Draw with other random numbers, after altering the logits."""
    generator = torch.Generator().manual_seed(seed)
    logits = long_tailed_logits(generator)
    targets = alter(logits).softmax(-1).multinomial(1, generator=generator)[:, 0]
    counts = torch.zeros(2, len(TAILS) + VOCABULARY)
    values = measure_draws(1.0, counts, logits.clone(), torch.arange(TOKENS), targets)
    return logits.softmax(-1), targets, values, counts.double()


@pytest.mark.parametrize("seed", range(5))
def test_honest_draws_are_plausible_and_their_measures_are_the_plain_ones(seed):
    probs, targets, values, counts = measured(seed)
    own = probs.gather(1, targets[:, None])
    plain = [own[:, 0].log(), (probs * (probs <= own)).sum(1)]
    torch.testing.assert_close(values[:, :2], torch.stack(plain, dim=1), atol=1e-5, rtol=1e-4)
    assert counts[:, len(TAILS) :].sum(1).tolist() == pytest.approx([TOKENS, TOKENS])
    assert count_p_values(*counts, slack=0).min() > 0.01
    assert rank_bias_p_value(*values[:, 2:].sum(0).tolist(), slack=0) > 0.01
    assert min(completion_p_value(rarity, LIMITS) for rarity in values[:, 1].split(20)) > 1e-4


def nucleus(logits):
    return logits.masked_fill(logits < -1.4 * torch.tensor(60.0).log(), -torch.inf)


@pytest.mark.parametrize("alter", [nucleus, lambda logits: logits / 0.8, lambda logits: logits / 1.2])
def test_a_truncated_tail_and_another_temperature_are_implausible(alter):
    assert count_p_values(*measured(0, alter)[3], LIMITS.count_slack).min() < IMPLAUSIBLE


def test_a_slight_drift_may_put_a_few_more_tokens_in_the_tail():
    counts = measured(0)[3]
    counts[:, 0] = torch.tensor([46, 6])  # among 2,000 tokens, and then among 60,000
    late = LIMITS.with_drift()
    assert count_p_values(*counts, late.count_slack, late.stray_share).min() < IMPLAUSIBLE
    counts[:, len(TAILS) :] = 30 * counts[1, len(TAILS) :]
    assert count_p_values(*counts, late.count_slack, late.stray_share).min() > IMPLAUSIBLE
    assert count_p_values(*counts, LIMITS.count_slack).min() < IMPLAUSIBLE


def test_a_completion_is_implausible_for_one_very_rare_token_or_many_rare_ones():
    assert completion_p_value(torch.tensor([1.0] * 500 + [1e-12]), LIMITS) < IMPLAUSIBLE
    assert completion_p_value(torch.tensor([1e-3] * 8), LIMITS) < IMPLAUSIBLE
    assert completion_p_value(torch.tensor([1e-3]), LIMITS) > IMPLAUSIBLE


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "is_plausible"), [(0.9, False), (1.0, True), (1.1, False)])
def test_the_rank_bias_shows_a_small_change_of_temperature(temperature, is_plausible):
    bias = sum(measured(seed, lambda logits: logits / temperature)[2][:, 2:].sum(0) for seed in range(3))
    assert (rank_bias_p_value(*bias.tolist(), LIMITS.rank_slack) >= IMPLAUSIBLE) == is_plausible


def test_tokens_that_tie_have_no_rank_bias():
    """In bfloat16 many do."""
    logits = torch.tensor([2.0, 2.0, 1.0, 1.0, 1.0, *[-3.0] * 200]).expand(205, -1).clone()
    probs = logits[0].softmax(-1)
    values = measure_draws(1.0, torch.zeros(2, len(TAILS) + 205), logits, torch.arange(205), torch.arange(205))
    assert (probs @ values[:, 2]).item() == pytest.approx(0, abs=1e-6)
    assert probs @ values[:, 2] ** 2 <= values[0, 3]
