"""The tests of the draws, on a synthetic distribution."""

import pytest
import torch

from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.tools.review.replay.scoring import TAILS, measure_draws
from reasoning_grpo.tools.review.replay.statistics import (
    IMPLAUSIBLE,
    completion_p_value,
    count_p_values,
    rank_bias_p_value,
)

VOCABULARY, TOKENS = 400, 2000


def measured(seed, alter=lambda logits: logits):
    """Draw from long-tailed distributions, like a language model's, after altering them."""
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.rand(TOKENS, VOCABULARY, generator=generator).argsort() + 1
    logits = -1.4 * ranks.log()
    targets = alter(logits).softmax(-1).multinomial(1, generator=generator)[:, 0]
    counts = torch.zeros(2, len(TAILS) + VOCABULARY)
    values = measure_draws(1.0, counts, logits.clone(), torch.arange(TOKENS), targets)
    return logits.softmax(-1), targets, values, counts.double()


@pytest.mark.parametrize("seed", range(5))
def test_honest_draws_are_plausible_and_their_measures_are_the_plain_ones(seed):
    probs, targets, values, counts = measured(seed)
    own = probs.gather(1, targets[:, None])
    plain = [
        own[:, 0].log(),
        (probs * (probs <= own)).sum(1),
        (probs.cumsum(1).gather(1, targets[:, None]) - own)[:, 0],
    ]
    torch.testing.assert_close(values[:, :3], torch.stack(plain, dim=1), atol=1e-5, rtol=1e-4)
    assert counts[:, len(TAILS) :].sum(1).tolist() == pytest.approx([TOKENS, TOKENS])
    assert count_p_values(*counts, slack=0).min() > 0.01
    assert rank_bias_p_value(*values[:, 3:].sum(0).tolist(), slack=0) > 0.01
    assert min(map(completion_p_value, values[:, 1].split(20))) > 1e-4


def nucleus(logits):
    return logits.masked_fill(logits < -1.4 * torch.tensor(60.0).log(), -torch.inf)


@pytest.mark.parametrize("alter", [nucleus, lambda logits: logits / 0.8, lambda logits: logits / 1.2])
def test_a_truncated_tail_and_another_temperature_are_implausible(alter):
    assert count_p_values(*measured(0, alter)[3], slack=0.01).min() < IMPLAUSIBLE


def test_a_completion_is_implausible_for_one_very_rare_token_or_many_rare_ones():
    assert completion_p_value(torch.tensor([1.0] * 500 + [1e-12])) < IMPLAUSIBLE
    assert completion_p_value(torch.tensor([1e-3] * 8)) < IMPLAUSIBLE < completion_p_value(torch.tensor([1e-3]))


@pytest.mark.parametrize(("temperature", "is_plausible"), [(0.9, False), (1.0, True), (1.1, False)])
def test_the_rank_bias_shows_a_small_change_of_temperature_under_bfloat16s_slack(temperature, is_plausible):
    bias = sum(measured(seed, lambda logits: logits / temperature)[2][:, 3:].sum(0) for seed in range(3))
    p_value = rank_bias_p_value(*bias.tolist(), ROUNDING["bfloat16"].lean_slack)
    assert (p_value >= IMPLAUSIBLE) == is_plausible


def test_tokens_that_tie_have_no_rank_bias():
    """In bfloat16 many do."""
    logits = torch.tensor([2.0, 2.0, 1.0, 1.0, 1.0, *[-3.0] * 200]).expand(205, -1).clone()
    probs = logits[0].softmax(-1)
    values = measure_draws(1.0, torch.zeros(2, len(TAILS) + 205), logits, torch.arange(205), torch.arange(205))
    assert (probs @ values[:, 3]).item() == pytest.approx(0, abs=1e-6)
    assert probs @ values[:, 3] ** 2 <= values[0, 4]
