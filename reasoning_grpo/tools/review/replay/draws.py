"""Test that recorded tokens are draws from the model. Only the reviewer's logits count, and no recorded log-prob."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.records.recorded import Recorded
from reasoning_grpo.tools.review.records.steps import StepClaim
from reasoning_grpo.tools.review.replay.limits import IMPLAUSIBLE, TokenLimits
from reasoning_grpo.tools.review.replay.scoring import TAILS, Draws, Tally

TELLING_NATS = 40  # other random numbers come this close to the seeds' draws less than once in 10⁸ times


def follow_their_seeds(draws: Draws, recorded: Recorded, made_by: StepClaim) -> bool:
    """Say whether the tokens must follow the sampling rule: the log says that they do, or the tokens show it.

    With other random numbers, a token's shortfall equals its negative log-prob on average.
    """
    if not recorded.temperature:
        return True
    return not made_by.speculates and (made_by.follows_rule or draws.surprisal - 2 * draws.shortfall > TELLING_NATS)


def without_outliers(draws: Draws, recorded: Recorded, is_seeded: bool, limits: TokenLimits) -> Recorded:
    """Leave out the few worst completions. In a rare state, such as garbled text, a slight drift changes much."""
    parts = zip(draws.shortfalls, draws.rarity, strict=True)
    fits = [-shortfalls.sum() if is_seeded else completion_p_value(rarity, limits) for shortfalls, rarity in parts]
    kept = sorted(torch.stack(fits).argsort()[2 + len(fits) // 64 :].tolist())
    return replace(recorded, samples=[recorded.samples[at] for at in kept], lines=[recorded.lines[at] for at in kept])


def shortfall_findings(draws: Draws, recorded: Recorded, limits: TokenLimits) -> Iterator[Finding]:
    """Limit the shortfalls of each completion, and then of all together."""
    shortfalls = torch.stack([part.sum() for part in draws.shortfalls]).nan_to_num(math.inf)
    surprisals = -torch.stack([part.sum() for part in draws.logprobs])
    worst = int((shortfalls - limits.shortfall_share * surprisals).argmax())
    rule, draw = ("seeded_draw", "their seeds draw") if recorded.temperature else ("greedy_shortfall", "are likeliest")
    for subject, index, shortfall, surprisal in (
        ("A completion's tokens", worst, shortfalls[worst].item(), surprisals[worst].item()),
        ("The tokens", None, draws.shortfall, draws.surprisal),
    ):
        if not shortfall <= (limit := limits.outlier + limits.shortfall_share * surprisal):
            message = f"{subject} trail those that {draw} by {shortfall:.3g} nats, past the limit of {limit:.3g}."
            yield recorded.finding(rule, message, index)
            return


def plausibility_findings(draws: Draws, so_far: Tally, recorded: Recorded, limits: TokenLimits) -> Iterator[Finding]:
    """Test sampled tokens by statistics, which hold for any random numbers. `so_far` tallies the whole run's."""
    p_values = torch.stack([completion_p_value(rarity, limits) for rarity in draws.rarity]) * len(draws.rarity)
    tests = [
        (p_values.min().item(), "A completion is too unlikely to have been sampled", int(p_values.argmin())),
        *((p_value, f"In this step, {fault}", None) for p_value, fault in _tally_tests(draws.tally, limits)),
        *((p_value, f"Up to this step, {fault}", None) for p_value, fault in _tally_tests(so_far, limits)),
    ]
    p_value, message, index = min(tests, key=lambda test: test[0])
    if not p_value >= IMPLAUSIBLE:
        yield recorded.finding("plausibility", f"{message}. The p-value is under {max(p_value, 1e-30):.0e}.", index)


def _tally_tests(tally: Tally, limits: TokenLimits) -> Iterator[tuple[float, str]]:
    observed, expected = tally.counts
    p_values = count_p_values(observed, expected, limits.count_slack, limits.stray_share)
    worst = int(p_values.argmin())
    kind = f"lie {TAILS[worst]}" if worst < len(TAILS) else f"have the id {worst - len(TAILS)}"
    yield p_values[worst].item(), f"{observed[worst]:.0f} tokens {kind}, where the model gives {expected[worst]:.3g}"

    bias, variance = tally.rank_bias.tolist()
    kind = "likelier, as at a lower" if bias > 0 else "rarer, as at a higher"
    yield rank_bias_p_value(bias, variance, limits.rank_slack), f"the tokens are {kind} temperature than the logged one"


def completion_p_value(rarity: Tensor, limits: TokenLimits) -> Tensor:
    """Combine the tokens' p-values, (tokens,), by Fisher's method and by Bonferroni's. Each allows for an outlier."""
    tokens, surprisals = torch.tensor(len(rarity)).double(), -rarity.double().clamp(1e-300, 1).log()
    total = surprisals.sum() / (1 + limits.count_slack) - limits.outlier
    rarest = tokens * (limits.outlier - surprisals.max()).exp()
    return 2 * torch.minimum(torch.special.gammaincc(tokens, total.clamp(min=0)), rarest)


def count_p_values(observed: Tensor, expected: Tensor, slack: float, stray_share: float = 0) -> Tensor:
    """Apply Chernoff's bound to each count, and multiply it by the number of counts of its kind."""
    allowed = slack * expected + stray_share * observed[len(TAILS) :].sum()
    nearest = observed.clamp(expected - allowed, expected + allowed + 1).clamp(min=1e-30)
    bounds = 2 * (observed - nearest - torch.xlogy(observed, observed / nearest)).exp()
    return torch.cat([part * len(part) for part in bounds.tensor_split([len(TAILS)])])


def rank_bias_p_value(bias: float, variance: float, slack: float) -> float:
    """Apply Freedman's inequality. A token from a flat distribution has a variance of 1/12, and the whole slack."""
    excess = abs(bias) - slack * 12 * variance
    return 2 * math.exp(-(excess**2) / (2 * variance + excess / 3)) if excess > 0 else 1.0
