"""The statistical tests of sampled tokens. Each p-value is an upper bound."""

import math

import torch
from torch import Tensor

from reasoning_grpo.tools.review.replay.scoring import TAILS

IMPLAUSIBLE = 1e-6  # the p-value below which a test fails, and so its false alarm rate on an honest step
KL_MARGIN = 3  # for the error of an estimate from few tokens
ROUNDING_MISSES = 0.1  # at most this share of its uncertain draws goes the other way, in an engine that follows a rule


def shortfall_counts(shortfalls: Tensor, mismatches: Tensor, unit: float) -> Tensor:
    """Return the tokens' total shortfall, and the most that differing weights explain. Both count in `unit` nats.

    Under the sampling rule, the mean shortfall equals KL(engine ‖ replay), whatever makes the two differ. The
    mismatches, engine minus replay, measure the same divergence. So drift raises both sides, and other draws only one.
    No token counts for more than one unit on either side, so a few outliers decide nothing.
    """
    by_k3 = ((-mismatches).expm1() + mismatches).clamp(max=unit).sum()
    clamped = mismatches.clamp(-unit, unit)
    by_mean = clamped.sum() - 2 * clamped.norm()  # noisier, but it sees tokens that only the replay would draw
    return torch.stack([shortfalls.clamp(max=unit).sum(), KL_MARGIN * by_k3.maximum(by_mean)]).double() / unit


def excess_p_value(observed: float, expected: float) -> float:
    """Apply Chernoff's bound to a sum of terms from 0 to 1."""
    return math.exp(observed - expected - observed * math.log(observed / expected)) if observed > expected else 1.0


def follow_their_seeds(hits: list[Tensor], logprobs: list[Tensor]) -> bool:
    """Say whether too many completions have their seeds' tokens for other random numbers to have made them.

    By luck, a token is a hit as often as it is drawn. Each list has a tensor of shape (tokens,) per completion.
    """
    telling, matching = 0, 0
    for is_hit, token_logprobs in zip(hits, logprobs, strict=True):
        gains = (ROUNDING_MISSES * token_logprobs.expm1()).log1p() - token_logprobs  # log-likelihood ratios
        telling += bool(gains.sum() > math.log(1000))
        matching += bool(gains.where(is_hit, math.log(ROUNDING_MISSES)).sum() > math.log(1000))
    return matching >= max(5, telling / 10)


def rank_bias_p_value(bias: float, variance: float, slack: float) -> float:
    """Apply Freedman's inequality. A token from a flat distribution has a variance of 1/12, and the whole slack."""
    excess = abs(bias) - slack * 12 * variance
    return 2 * math.exp(-(excess**2) / (2 * variance + excess / 3)) if excess > 0 else 1.0


def completion_p_value(rarity: Tensor) -> Tensor:
    """Combine the tokens' p-values, (tokens,), both by Fisher's method and by Bonferroni's, and take the smaller."""
    tokens, rarity = torch.tensor(len(rarity)).double(), rarity.double().clamp(1e-300, 1)
    return 2 * torch.minimum(torch.special.gammaincc(tokens, -rarity.log().sum()), tokens * rarity.min())


def count_p_values(observed: Tensor, expected: Tensor, slack: float, outliers: int = 0) -> Tensor:
    """Apply Chernoff's bound to each count, and multiply it by the number of counts of its kind."""
    nearest = observed.clamp(expected * (1 - slack), expected * (1 + slack) + outliers).clamp(min=1e-30)
    bounds = 2 * (observed - nearest - torch.xlogy(observed, observed / nearest)).exp()
    return torch.cat([part * len(part) for part in bounds.tensor_split([len(TAILS)])])
