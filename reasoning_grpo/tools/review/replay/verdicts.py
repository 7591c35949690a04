"""Decide whether a step's records are what the model produces."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from reasoning_grpo.algorithm.seeds import sample_seed, segment_seed
from reasoning_grpo.config import Config
from reasoning_grpo.config.rounding import Rounding
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.replay.claims import StepClaim
from reasoning_grpo.tools.review.replay.recorded import Recorded
from reasoning_grpo.tools.review.replay.scoring import TAILS, Draws, Tally

IMPLAUSIBLE = 1e-6  # the p-value below which a test fails, and so its false alarm rate on an honest step
EXACT = 1e-4  # a token that misses its seed's draw by no more than this is a hit
MISMATCH_MESSAGE = "The model's log-probs differ from the recorded ones by {:.2g} nats per token"


@dataclass
class StepVerdict:
    config: Config
    claim: StepClaim
    limits: Rounding
    metrics: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    _mismatch_sum: float = 0.0  # over the tokens of the segments so far
    _tokens: int = 0

    def check_draws(self, draws: Draws, so_far: Tally, is_seeded: bool, recorded: Recorded) -> None:
        """Check one segment of the step's completions, and keep only its sums. `so_far` covers the whole run."""
        logged = [torch.tensor(sample.completion.logprobs) for sample in recorded.samples]
        mismatches = [(model - engine).abs() for model, engine in zip(draws.logprobs, logged, strict=True)]
        self._mismatch_sum += torch.cat(mismatches).sum().item()
        self._tokens += sum(map(len, mismatches))
        means, limit = [mismatch.mean() for mismatch in mismatches], self._scaled(self.limits.answer_gap)
        self._check_limit("answer_gap", means, limit, f"{MISMATCH_MESSAGE} in one completion", recorded)

        misses = _seeded_misses(self.config.seed or 0, recorded, draws)
        if is_seeded or _follow_their_seeds(misses, draws):  # whichever engine the log names
            limit = self._scaled(self.limits.seeded_draw)
            self._check_limit("seeded_draw", misses, limit, "A token misses the draw of its seed by {:.2g}", recorded)

        p_values = torch.stack([completion_p_value(rarity) for rarity in draws.rarity]) * len(draws.rarity)
        message = "A completion is too unlikely to have been sampled from the model"
        self._check_p_value(p_values.min().item(), message, recorded, recorded.lines[int(p_values.argmin())])
        self._check_tally(draws.tally, "In this step", recorded)
        self._check_tally(so_far, "Up to this step", recorded)

    def check_mismatch(self, recorded: Recorded) -> None:
        """Check the step's mean log-prob mismatch, once `check_draws` has seen all its segments."""
        mean = torch.tensor(self._mismatch_sum / self._tokens)
        self._check_limit("logprob_gap", [mean], self._scaled(self.limits.step_gap), MISMATCH_MESSAGE, recorded)

    def check_gradient(self, norm: float, recorded: Recorded) -> None:
        logged = self.claim.grad_norm
        error = torch.inf if logged is None else abs(norm - logged) / max(norm, abs(logged), 1e-6)
        message = f"The gradient norm is {norm:.6g} and the log says {logged}, a relative difference of {{:.2g}}"
        self._check_limit("grad_norm_error", [torch.tensor(error)], self.limits.grad_norm, message, recorded)

    def check_greedy(self, shortfalls: Sequence[Tensor], recorded: Recorded) -> None:
        message = "An evaluation completion is not the greedy one: a token trails the best by {:.2g} nats"
        largest = [shortfall.max() for shortfall in shortfalls]
        self._check_limit("greedy_shortfall", largest, self.limits.near_tie, message, recorded)

    def _check_tally(self, tally: Tally, span: str, recorded: Recorded) -> None:
        observed, expected = tally.counts
        p_values = count_p_values(observed, expected, self.limits.count_slack)
        worst = int(p_values.argmin())
        kind = f"lie {TAILS[worst]}" if worst < len(TAILS) else f"have the id {worst - len(TAILS)}"
        message = f"{span}, {observed[worst]:.0f} tokens {kind}, where the model gives {expected[worst]:.3g}"
        self._check_p_value(p_values[worst].item(), message, recorded)

        bias, variance = tally.rank_bias.tolist()
        kind = "likelier, as at a lower" if bias > 0 else "rarer, as at a higher"
        message = f"{span}, the tokens are on the whole {kind} temperature than the logged one"
        self._check_p_value(rank_bias_p_value(bias, variance, self.limits.lean_slack), message, recorded)

    def _scaled(self, limit: float) -> float:
        """Widen a limit at a low temperature, which magnifies the rounding of the logits."""
        return limit * max(1, 1 / self.config.rollout.temperature)

    def _check_limit(self, name: str, values: Sequence[Tensor], limit: float, message: str, recorded: Recorded) -> None:
        """Fail if any value exceeds the limit. There is one value for the step, or one per sample."""
        worst, index = torch.stack(list(values)).nan_to_num(1e30, 1e30).max(0)
        self.metrics[name] = max(self.metrics.get(name, 0), worst.item())
        if worst > limit:
            line = recorded.lines[int(index)] if len(values) == len(recorded.lines) else None
            self._fail(name, f"{message.format(worst)}, past the limit of {limit:g}.", recorded, line)

    def _check_p_value(self, p_value: float, message: str, recorded: Recorded, line: int | None = None) -> None:
        self.metrics["plausibility"] = min(self.metrics.get("plausibility", 1), p_value)
        if not p_value >= IMPLAUSIBLE:
            self._fail("plausibility", f"{message}. The p-value is under {max(p_value, 1e-30):.0e}.", recorded, line)

    def _fail(self, rule: str, message: str, recorded: Recorded, line: int | None) -> None:
        if all(finding.rule != rule for finding in self.findings):
            self.findings.append(Finding(rule, message, line, file=recorded.file, step=self.claim.step))


def _seeded_misses(run_seed: int, recorded: Recorded, draws: Draws) -> list[Tensor]:
    """Return, per sample, the largest distance of a token's random number from that token's interval of the CDF.

    The Transformers engine samples by inverse CDF, with one number per token from the request's seed.
    """
    misses = []
    for sample, below, logprobs in zip(recorded.samples, draws.below, draws.logprobs, strict=True):
        numbers = random.Random(segment_seed(sample_seed(run_seed, sample.id), recorded.segment))
        points = torch.tensor([numbers.random() for _ in below])
        misses.append(torch.maximum(below - points, points - below - logprobs.exp()).clamp(min=0).max())
    return misses


def _follow_their_seeds(misses: list[Tensor], draws: Draws) -> bool:
    """Say whether too many completions match the Transformers engine's draws for another engine to have made them."""
    by_luck = [(logprobs.exp() + 2 * EXACT).clamp(max=1).prod() for logprobs in draws.logprobs]
    hits = [bool(miss <= EXACT) for miss, probability in zip(misses, by_luck, strict=True) if probability < 1e-3]
    return sum(hits) >= max(5, len(hits) / 10)


def rank_bias_p_value(bias: float, variance: float, slack: float) -> float:
    """Apply Freedman's inequality. A token from a flat distribution has a variance of 1/12, and the whole slack."""
    excess = abs(bias) - slack * 12 * variance
    return 2 * math.exp(-(excess**2) / (2 * variance + excess / 3)) if excess > 0 else 1.0


def completion_p_value(rarity: Tensor) -> Tensor:
    """Combine the tokens' p-values, (tokens,), both by Fisher's method and by Bonferroni's, and take the smaller."""
    tokens, rarity = torch.tensor(len(rarity)).double(), rarity.double().clamp(1e-300, 1)
    return 2 * torch.minimum(torch.special.gammaincc(tokens, -rarity.log().sum()), tokens * rarity.min())


def count_p_values(observed: Tensor, expected: Tensor, slack: float) -> Tensor:
    """Apply Chernoff's bound to each count, and multiply it by the number of counts of its kind."""
    nearest = observed.clamp(expected * (1 - slack), expected * (1 + slack)).clamp(min=1e-30)
    bounds = 2 * (observed - nearest - torch.xlogy(observed, observed / nearest)).exp()
    return torch.cat([part * len(part) for part in bounds.tensor_split([len(TAILS)])])
