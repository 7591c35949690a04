"""Decide whether a step's records are what the model produces."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from reasoning_grpo.algorithm.seeds import sample_seed, segment_seed
from reasoning_grpo.config import Config
from reasoning_grpo.config.rounding import Rounding
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.replay import statistics
from reasoning_grpo.tools.review.replay.claims import StepClaim
from reasoning_grpo.tools.review.replay.drift import Drift, Levels, Outliers
from reasoning_grpo.tools.review.replay.recorded import Recorded
from reasoning_grpo.tools.review.replay.scoring import TAILS, Draws, Tally

EXACT = 1e-4  # a token that misses its seed's draw by no more than this is a hit
MISMATCH_MESSAGE = "The model's log-probs differ from the recorded ones by {:.2g} nats per token"
# The first two kinds of test measure how far the weights are apart, and `assuming` ones take them to be the same.
# A `decisive` test holds at any distance.
Kind = Literal["mismatch", "gradient", "assuming", "decisive"]


@dataclass
class StepVerdict:
    config: Config
    claim: StepClaim
    limits: Rounding
    drift: Drift
    has_experts: bool
    metrics: dict[str, float] = field(default_factory=dict)
    levels: Levels = field(default_factory=Levels)
    tokens: int = 0  # of the segments so far
    recomputed_tokens: int = 0
    excused_tokens: int = 0
    _failures: list[tuple[Kind, Finding]] = field(default_factory=list)
    _mismatch_sum: float = 0.0
    _mismatch_tokens: int = 0

    @property
    def is_undecided(self) -> bool:
        return (self.levels.are_exceeded or self.drift.levels.are_exceeded) and self.drift.explains(self.levels)

    @property
    def findings(self) -> list[Finding]:
        """Return the failures that drift cannot explain."""
        return [finding for kind, finding in self._failures if kind == "decisive" or not self.is_undecided]

    def fail(self, finding: Finding, kind: Kind = "decisive") -> None:
        if all((earlier.rule, earlier_kind) != (finding.rule, kind) for earlier_kind, earlier in self._failures):
            self._failures.append((kind, finding))

    def check_draws(self, draws: Draws, made_by: StepClaim, recorded: Recorded) -> None:
        """Check one segment of the step's completions, and keep only its sums. `made_by` is the step that made it."""
        logged = [torch.tensor(sample.completion.logprobs) for sample in recorded.samples]
        mismatches = [engine - model for model, engine in zip(draws.logprobs, logged, strict=True)]
        self.drift.see(torch.cat(mismatches))
        # The tokens themselves can show a rule, whichever engine the log names.
        hits = [shortfalls <= EXACT for shortfalls in draws.shortfalls]
        is_seeded = not made_by.speculates and (
            made_by.draw_rule == "gumbel" or statistics.follow_their_seeds(hits, draws.logprobs)
        )
        shortfalls = draws.shortfalls if is_seeded else list(map(torch.zeros_like, logged))
        shortfalls, kept_mismatches = self._without_outliers(shortfalls, mismatches)

        tokens = sum(map(len, logged))
        self.tokens += tokens
        self._mismatch_sum += torch.cat(kept_mismatches).abs().sum().item()
        self._mismatch_tokens += tokens
        means, message = (
            [mismatch.abs().mean() for mismatch in kept_mismatches],
            f"{MISMATCH_MESSAGE} in one completion",
        )
        self._check_limit("mismatch", "answer_gap", means, self._scaled(self.limits.answer_gap), message, recorded)

        if is_seeded:
            self._check_shortfalls(shortfalls, torch.cat(kept_mismatches), recorded)
        if is_seeded or self._check_inverse_cdf(draws, made_by, recorded):
            self.recomputed_tokens += tokens
        self._check_plausibility(draws, mismatches, recorded)

    def check_mismatch(self, recorded: Recorded) -> None:
        """Check the step's mean log-prob mismatch, once `check_draws` has seen all its segments."""
        mean, limit = self._mismatch_sum / max(self._mismatch_tokens, 1), self._scaled(self.limits.step_gap)
        self._check_limit("mismatch", "logprob_gap", [torch.tensor(mean)], limit, MISMATCH_MESSAGE, recorded)

    def check_gradient(self, norm: float, recorded: Recorded) -> None:
        logged = self.claim.grad_norm
        error = torch.inf if logged is None else abs(norm - logged) / max(norm, abs(logged), 1e-6)
        message = f"The gradient norm is {norm:.6g} and the log says {logged}, a relative difference of {{:.2g}}"
        self._check_limit(
            "gradient", "grad_norm_error", [torch.tensor(error)], self.limits.grad_norm, message, recorded
        )

    def check_greedy(self, shortfalls: Sequence[Tensor], recorded: Recorded) -> None:
        """An evaluation has an allowance of its own, since each outlier could change a verdict."""
        limit = self.drift.tolerance(self.limits.near_tie)
        outliers = Outliers(self.drift.outliers.share, sum(map(len, shortfalls)))
        if outliers.excuse([shortfall > limit for shortfall in shortfalls]):
            shortfalls = [shortfall.masked_fill(shortfall > limit, 0) for shortfall in shortfalls]
            self.excused_tokens += outliers.used
        message = "An evaluation completion is not the greedy one: a token trails the best by {:.2g} nats"
        largest = [shortfall.max() for shortfall in shortfalls]
        self._check_limit("assuming", "greedy_shortfall", largest, limit, message, recorded)

    def _without_outliers(
        self, shortfalls: list[Tensor], mismatches: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Set the tokens to 0 that would fail a test alone, if they are few enough."""
        tolerance, suspects = self.drift.tolerance(self._scaled(self.limits.seeded_draw)), []
        for shortfall, mismatch in zip(shortfalls, mismatches, strict=True):
            # A dense model that gave the same log-prob had the same logits, and so cannot have drawn another token.
            may_differ = self.has_experts | (mismatch.abs() > self.limits.step_gap)
            is_heavy = mismatch.abs() > max(tolerance, self.limits.answer_gap * len(mismatch) / 2)
            suspects.append((may_differ & (shortfall > tolerance)) | is_heavy)
        if not self.drift.outliers.excuse(suspects):
            return shortfalls, mismatches
        self.excused_tokens += int(torch.cat(suspects).sum())
        shortfalls, mismatches = (
            list(map(torch.masked_fill, part, suspects, [0] * len(part))) for part in (shortfalls, mismatches)
        )
        return shortfalls, mismatches

    def _check_shortfalls(self, shortfalls: list[Tensor], mismatches: Tensor, recorded: Recorded) -> None:
        """Look for one token that is far from its seed's draw, and then for many that are a little off."""
        limit = self.drift.tolerance(self._scaled(self.limits.seeded_draw))
        message = "A token trails the one that its seed draws by {:.2g} nats"
        self._check_limit("decisive", "seeded_draw", [part.max() for part in shortfalls], limit, message, recorded)

        counts = statistics.shortfall_counts(torch.cat(shortfalls), mismatches, max(self.drift.noise, EXACT))
        self.drift.shortfall_counts = self.drift.shortfall_counts + counts
        for span, (observed, expected) in (("In", counts.tolist()), ("Up to", self.drift.shortfall_counts.tolist())):
            message = f"{span} this step, more tokens miss their seeds' draws than the log-prob mismatch explains"
            self._check_p_value(
                "decisive", "seeded_share", statistics.excess_p_value(observed, expected + 1), message, recorded
            )

    def _check_inverse_cdf(self, draws: Draws, made_by: StepClaim, recorded: Recorded) -> bool:
        """Check the Transformers engine's draws from before rules version 4, and return whether these are such."""
        misses = []
        for sample, below, logprobs in zip(recorded.samples, draws.below, draws.logprobs, strict=True):
            numbers = random.Random(segment_seed(sample_seed(self.config.seed or 0, sample.id), recorded.segment))
            points = torch.tensor([numbers.random() for _ in below])
            misses.append(torch.maximum(below - points, points - below - logprobs.exp()).clamp(min=0))
        hits = [miss <= EXACT for miss in misses]
        if made_by.draw_rule != "inverse_cdf" and not statistics.follow_their_seeds(hits, draws.logprobs):
            return False
        limit = self.drift.tolerance(self._scaled(self.limits.cdf_draw))
        message = "A token misses the draw of its seed by {:.2g}"
        self._check_limit("assuming", "seeded_draw", [miss.max() for miss in misses], limit, message, recorded)
        return True

    def _check_plausibility(self, draws: Draws, mismatches: list[Tensor], recorded: Recorded) -> None:
        # A token that was likelier for the engine was less rare. The mismatch has tests of its own.
        rarities = (
            rarity * mismatch.clamp(min=0).exp() for rarity, mismatch in zip(draws.rarity, mismatches, strict=True)
        )
        p_values = torch.stack(list(map(statistics.completion_p_value, rarities))) * len(mismatches)
        message, line = (
            "A completion is too unlikely to have been sampled from the model",
            recorded.lines[int(p_values.argmin())],
        )
        self._check_p_value("assuming", "plausibility", p_values.min().item(), message, recorded, line)
        self.drift.tally += draws.tally
        self._check_tally(draws.tally, "In this step", recorded)
        self._check_tally(self.drift.tally, "Up to this step", recorded)

    def _check_tally(self, tally: Tally, span: str, recorded: Recorded) -> None:
        (observed, expected), drift = tally.counts, self.drift
        slack = self.limits.count_slack + drift.added_noise
        p_values = statistics.count_p_values(observed, expected, slack, drift.outliers.used)
        worst = int(p_values.argmin())
        kind = f"lie {TAILS[worst]}" if worst < len(TAILS) else f"have the id {worst - len(TAILS)}"
        message = f"{span}, {observed[worst]:.0f} tokens {kind}, where the model gives {expected[worst]:.3g}"
        self._check_p_value("assuming", "plausibility", p_values[worst].item(), message, recorded)

        bias, variance = tally.rank_bias.tolist()
        kind = "likelier, as at a lower" if bias > 0 else "rarer, as at a higher"
        message = f"{span}, the tokens are on the whole {kind} temperature than the logged one"
        p_value = statistics.rank_bias_p_value(bias, variance, self.limits.lean_slack + drift.added_noise / 10)
        self._check_p_value("assuming", "plausibility", p_value, message, recorded)

    def _scaled(self, limit: float) -> float:
        """Widen a limit at a low temperature, which magnifies the rounding of the logits."""
        return limit * max(1, 1 / self.config.rollout.temperature)

    def _check_limit(
        self, kind: Kind, name: str, values: Sequence[Tensor], limit: float, message: str, recorded: Recorded
    ) -> None:
        """Fail if any value exceeds the limit. There is one value for the step, or one per sample."""
        worst, index = torch.stack(list(values)).nan_to_num(1e30, 1e30).max(0)
        self.metrics[name] = max(self.metrics.get(name, 0), worst.item())
        if kind in ("mismatch", "gradient"):
            setattr(self.levels, kind, max(getattr(self.levels, kind), worst.item() / limit))
        if worst > limit:
            line = recorded.lines[int(index)] if len(values) == len(recorded.lines) else None
            message = f"{message.format(worst)}, past the limit of {limit:.2g}."
            self.fail(Finding(name, message, line, file=recorded.file, step=self.claim.step), kind)

    def _check_p_value(
        self, kind: Kind, name: str, p_value: float, message: str, recorded: Recorded, line: int | None = None
    ) -> None:
        self.metrics[name] = min(self.metrics.get(name, 1), p_value)
        if not p_value >= statistics.IMPLAUSIBLE:
            message = f"{message}. The p-value is under {max(p_value, 1e-30):.0e}."
            self.fail(Finding(name, message, line, file=recorded.file, step=self.claim.step), kind)
