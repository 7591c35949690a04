"""Whether a step's records are what the model gives."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from reasoning_grpo.config import Config
from reasoning_grpo.config.rounding import Rounding
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.replay.claims import StepClaim
from reasoning_grpo.tools.review.replay.recorded import Answers, Segments
from reasoning_grpo.tools.review.replay.scoring import TAILS, Draws, Tally

IMPLAUSIBLE = 1e-6  # the most often that one test of the draws may fail an honest step
EXACT = 1e-4  # a miss of a seed's draw that is only rounding
GAP_MESSAGE = "The model's log-probs differ from the recorded ones by {:.2g} nats a token"
Source = Answers | Segments


@dataclass
class StepVerdict:
    claim: StepClaim
    limits: Rounding
    figures: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    _gap_sum: float = 0.0  # over the tokens of the segments so far
    _tokens: int = 0

    def judge_segments(self, config: Config, answers: Segments, draws: Draws, so_far: Tally, is_seeded: bool) -> None:
        """Each of a step's segments is judged in its turn, so only sums are kept of it."""
        recorded = [torch.tensor(one.completion.logprobs) for one in answers.samples]
        gaps = [(ours - theirs).abs() for ours, theirs in zip(draws.logprobs, recorded, strict=True)]
        self._gap_sum += torch.cat(gaps).sum().item()
        self._tokens += sum(map(len, gaps))
        each, limit = [gap.mean() for gap in gaps], self.limits.answer_gap * _magnified(config)
        self._limit("answer_gap", each, limit, f"{GAP_MESSAGE} in one answer", answers)
        misses = _seeded_misses(answers, draws)
        if is_seeded or _follow_their_seeds(misses, draws):  # whichever engine the log names
            limit = self.limits.seeded_draw * _magnified(config)
            self._limit("seeded_draw", misses, limit, "A token misses the draw of its seed by {:.2g}", answers)

        chances = torch.stack([_chance_of_answer(rarity) for rarity in draws.rarity]) * len(draws.rarity)
        message = "An answer is too unlikely to be a draw from the model"
        self._plausible(chances.min().item(), message, answers, answers.lines[int(chances.argmin())])
        self._judge_tally(draws.tally, "In this step", answers)
        self._judge_tally(so_far, "Up to this step", answers)

    def _judge_tally(self, tally: Tally, span: str, answers: Segments) -> None:
        observed, expected = tally.counts
        chances = _chances_of_counts(observed, expected, self.limits.count_slack)
        worst = int(chances.argmin())
        kind = f"lie {TAILS[worst]}" if worst < len(TAILS) else f"have the id {worst - len(TAILS)}"
        message = f"{span}, {observed[worst]:.0f} tokens {kind}, where the model gives {expected[worst]:.3g}"
        self._plausible(chances[worst].item(), message, answers)
        lean, variance = tally.lean.tolist()
        kind = "likelier, as at a lower" if lean > 0 else "rarer, as at a higher"
        message = f"{span}, the tokens are on the whole {kind} temperature than the logged one"
        self._plausible(_chance_of_lean(lean, variance, self.limits.lean_slack), message, answers)

    def judge_gap(self, config: Config, answers: Answers) -> None:
        """Once all the step's segments have been judged."""
        gap, limit = torch.tensor(self._gap_sum / self._tokens), self.limits.step_gap * _magnified(config)
        self._limit("logprob_gap", [gap], limit, GAP_MESSAGE, answers)

    def judge_gradient(self, norm: float, answers: Answers) -> None:
        logged = self.claim.grad_norm
        error = torch.inf if logged is None else abs(norm - logged) / max(norm, abs(logged), 1e-6)
        message = f"The gradient's norm is {norm:.6g} and the log says {logged}, which differ by a share of {{:.2g}}"
        self._limit("grad_norm_error", [torch.tensor(error)], self.limits.grad_norm, message, answers)

    def judge_evaluation(self, answers: Answers, shortfalls: Sequence[Tensor]) -> None:
        message = "An evaluation answer is not the greedy one: a token trails the best by {:.2g} nats"
        self._limit("greedy_shortfall", [one.max() for one in shortfalls], self.limits.near_tie, message, answers)

    def _limit(self, name: str, values: Sequence[Tensor], limit: float, message: str, answers: Source) -> None:
        """`values` has one for the step, or one for each answer."""
        worst, place = torch.stack(list(values)).nan_to_num(1e30, 1e30).max(0)
        self.figures[name] = max(self.figures.get(name, 0), worst.item())
        if worst > limit:
            line = answers.lines[int(place)] if len(values) == len(answers.lines) else None
            self._fail(name, f"{message.format(worst)}, past the limit of {limit:g}.", answers, line)

    def _plausible(self, chance: float, message: str, answers: Source, line: int | None = None) -> None:
        self.figures["plausibility"] = min(self.figures.get("plausibility", 1), chance)
        if not chance >= IMPLAUSIBLE:
            self._fail("plausibility", f"{message}. That has a chance under {max(chance, 1e-30):.0e}.", answers, line)

    def _fail(self, rule: str, message: str, answers: Source, line: int | None) -> None:
        if all(finding.rule != rule for finding in self.findings):
            self.findings.append(Finding(rule, message, line, file=answers.file, step=self.claim.step))


def _magnified(config: Config) -> float:
    """A low temperature magnifies the rounding of the logits."""
    return max(1, 1 / config.rollout.temperature)


def _seeded_misses(answers: Segments, draws: Draws) -> list[Tensor]:
    """The Transformers engine takes the token whose share of [0, 1] holds the seed's next number."""
    misses = []
    for seed, below, logprobs in zip(answers.seeds, draws.below, draws.logprobs, strict=True):
        numbers = random.Random(seed)
        points = torch.tensor([numbers.random() for _ in below])
        misses.append(torch.maximum(below - points, points - below - logprobs.exp()).clamp(min=0).max())
    return misses


def _follow_their_seeds(misses: list[Tensor], draws: Draws) -> bool:
    """Whether far too many answers are what that engine would draw for another to have made them."""
    lucks = [(logprobs.exp() + 2 * EXACT).clamp(max=1).prod() for logprobs in draws.logprobs]
    hits = [bool(miss <= EXACT) for miss, luck in zip(misses, lucks, strict=True) if luck < 1e-3]
    return sum(hits) >= max(5, len(hits) / 10)


def _chance_of_lean(lean: float, variance: float, slack: float) -> float:
    """Freedman's bound. A token that could be any has a variance of 1/12, and gets the whole slack."""
    excess = abs(lean) - slack * 12 * variance
    return 2 * math.exp(-(excess**2) / (2 * variance + excess / 3)) if excess > 0 else 1.0


def _chance_of_answer(rarity: Tensor) -> Tensor:
    """Each token's rarity is a p-value. They are joined by Fisher's method, and by the smallest alone."""
    tokens, rarity = torch.tensor(len(rarity)).double(), rarity.double().clamp(1e-300, 1)
    return 2 * torch.minimum(torch.special.gammaincc(tokens, -rarity.log().sum()), tokens * rarity.min())


def _chances_of_counts(observed: Tensor, expected: Tensor, slack: float) -> Tensor:
    """Chernoff's bound on each count, times the number of counts of its kind."""
    nearest = observed.clamp(expected * (1 - slack), expected * (1 + slack)).clamp(min=1e-30)
    chances = 2 * (observed - nearest - torch.xlogy(observed, observed / nearest)).exp()
    return torch.cat([part * len(part) for part in chances.tensor_split([len(TAILS)])])
