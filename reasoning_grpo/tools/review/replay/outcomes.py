"""Measure the outcome: generate recorded completions again with the reviewer's engine, and compare the two sets.

A limit per token lets a few chosen tokens through, and a few tokens decide an answer or end a completion. So what a
submitter could gain by is measured directly: the accuracy, the reward and the length.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Self

from reasoning_grpo.config import Config
from reasoning_grpo.records import Group, Sample, Verdict
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.records.recorded import Recorded
from reasoning_grpo.tools.review.replay import limits
from reasoning_grpo.tools.review.replay.claims import Accuracy, Claims

RUN_COMPLETIONS, STEP_COMPLETIONS = 4096, 256  # about the most that are generated again
EXACT_STEPS = 1 / 8  # the share of those steps that is picked even if their tokens are the seeds' own
EXTRA_EVALUATIONS = 3  # if the first falls short of the logged accuracy


@dataclass(frozen=True)
class Comparison:
    """Sums over pairs of values, which for an honest run are equally likely to be either way round."""

    pairs: int = 0
    logged: float = 0.0
    measured: float = 0.0
    squared_differences: float = 0.0

    @classmethod
    def of(cls, logged: Sequence[float], measured: Sequence[float]) -> Self:
        squares = sum((first - second) ** 2 for first, second in zip(logged, measured, strict=True))
        return cls(len(logged), sum(logged), sum(measured), squares)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(first + second for first, second in zip(astuple(self), astuple(other), strict=True)))

    def p_above(self, slack: float) -> float:
        """Return the p-value of so high a logged sum. Pairs that coincide add no noise, so shared seeds sharpen it."""
        return self._tail(self.logged - self.measured - slack)

    def p_below(self, slack: float) -> float:
        return self._tail(self.measured - self.logged - slack)

    def p_value(self, slack: float) -> float:
        return 2 * min(self.p_above(slack), self.p_below(slack))

    def _tail(self, excess: float) -> float:
        if not self.squared_differences:
            return 1.0
        return math.erfc(excess / math.sqrt(2 * self.squared_differences)) / 2


class Regenerator:
    """Every rank calls `check_evaluation` and `check_step`, with engines that hold the weights to test."""

    def __init__(self, config: Config, claims: Claims, rollouts: RolloutManager) -> None:
        self._config, self._claims, self._rollouts = config, claims, rollouts
        self._random = random.Random(claims.seed)
        self._versions = self._random.sample(range(claims.start, len(claims.steps)), len(claims.steps) - claims.start)
        self._can_grade = bool(claims.reward or not config.verifier.reward)
        self.reward = self.length = self.squared_length = self.order = Comparison()
        self.accuracy: Accuracy | None = None
        self.latest: list[Sample] = []  # the last that were generated
        self.p_values: dict[str, float] = {}  # of so high an accuracy and of so few tokens, in an honest run

    def picks(self, version: int, is_exact: bool) -> bool:
        """Say whether to generate again what this version did. Tokens that are the seeds' own would mostly repeat."""
        per_step = min(STEP_COMPLETIONS, self._config.prompts_per_step * self._config.selection.candidates_at_a_time)
        count = min(len(self._versions), RUN_COMPLETIONS / per_step) * (EXACT_STEPS if is_exact else 1)
        return version in self._versions[: math.ceil(count)]

    def check_evaluation(self, recorded: Recorded) -> list[Finding]:
        """Measure the accuracy of the passing evaluation."""
        logged, passes = _correct(recorded.samples), [_correct(self._generate(recorded, recorded.samples))]
        falls_short = sum(logged) - sum(passes[0]) > limits.LEAST_MARGIN * len(logged)
        if self._rollouts.job.broadcast(falls_short and self._can_grade) and recorded.temperature:
            passes += [_correct(self._generate(recorded, recorded.samples, False)) for _ in range(EXTRA_EVALUATIONS)]
        if not (logged and self._can_grade):
            return []
        measured, target = list(map(fmean, zip(*passes, strict=True))), self._claims.target
        is_confirmed = fmean(measured) >= target - target_margin(target, len(logged))
        self.accuracy = Accuracy(logged=fmean(logged), measured=fmean(measured), is_confirmed=is_confirmed)
        # A run stops at its first lucky evaluation, so each of its evaluations was a try.
        p_value = Comparison.of(logged, measured).p_above(limits.ACCURACY_SLACK * len(logged))
        self.p_values["accuracy"] = min(1, p_value * self._claims.evaluations)
        fault = f"The logged accuracy is {fmean(logged):.3f}, but generated again it is {fmean(measured):.3f}"
        return list(_findings(recorded, "measured_accuracy", self.p_values["accuracy"], fault))

    def check_step(self, recorded: Recorded, same_seeds: bool) -> list[Finding]:
        """Add some of these completions to the run's comparisons, and test those."""
        first = self._random.randrange(max(1, len(recorded.samples) - STEP_COMPLETIONS + 1))
        logged = recorded.samples[first : first + STEP_COMPLETIONS]
        again = self._generate(recorded, logged, same_seeds)
        lengths = [sample.sampled_tokens for sample in logged]
        earlier = (recorded.before_segment(sample).sampled_tokens for sample in logged)
        new_lengths = [sample.sampled_tokens - before for sample, before in zip(again, earlier, strict=True)]
        self.length += Comparison.of(lengths, new_lengths)
        self.p_values["length"] = self.length.p_below(limits.LENGTH_SLACK * self.length.measured)
        # The longest completions set a step's time, and shortening them hardly shows in the mean.
        self.squared_length += Comparison.of(*([length**2 for length in part] for part in (lengths, new_lengths)))
        if self._can_grade:
            self.reward += Comparison.of(_correct(logged), _correct(again))

        findings: list[Finding] = []
        squares = self.squared_length
        for rule, name, sums, slack in (
            ("measured_reward", "share of correct completions", self.reward, limits.REWARD_SLACK * self.reward.pairs),
            ("measured_length", "mean length", self.length, limits.LENGTH_SLACK * self.length.measured),
            ("measured_length", "mean squared length", squares, 2 * limits.LENGTH_SLACK * squares.measured),
        ):
            count = max(sums.pairs, 1)
            means = f"{sums.logged / count:.3g} in the records, but {sums.measured / count:.3g} when generated again"
            findings += _findings(recorded, rule, sums.p_value(slack), f"Up to this step, the {name} is {means}")
        return findings

    def check_order(self, groups: Sequence[Group], recorded: Recorded) -> list[Finding]:
        """Selection prefers a group's first candidates, so an engine that sorts them would train on fewer tokens."""
        count = self._config.selection.candidates_at_a_time  # whether more follow depends on these
        for group in groups:
            lengths = [sample.sampled_tokens for sample in group.samples[:count]]
            self.order += Comparison.of(lengths[: count // 2], lengths[::-1][: count // 2])
        totals = f"{self.order.logged:,.0f} tokens, and their last ones {self.order.measured:,.0f}"
        fault = f"Up to this step, the groups' first candidates have {totals}"
        return list(_findings(recorded, "candidate_order", self.order.p_value(slack=0), fault))

    def _generate(self, recorded: Recorded, samples: Sequence[Sample], same_seeds: bool = True) -> list[Sample]:
        """Other seeds are the reviewer's secret, so that a submitter cannot fit its completions to these."""
        offset = 0 if same_seeds else self._random.randrange(2**16, 2**60)
        unfinished = list(map(recorded.before_segment, samples))
        for sample in unfinished:
            sample.id = sample.id._replace(candidate=sample.id.candidate + offset)
        self.latest = self._rollouts.complete(unfinished, recorded.temperature, recorded.segment_tokens)
        return self.latest


def target_margin(target: float, completions: int) -> float:
    """Return how far below the target a measured accuracy may be. It follows from the benchmark alone."""
    return max(limits.LEAST_MARGIN, limits.LUCKY_STANDARD_ERRORS * math.sqrt(target * (1 - target) / completions))


def _correct(samples: Sequence[Sample]) -> list[float]:
    return [float(sample.verdict is Verdict.CORRECT) for sample in samples]


def _findings(recorded: Recorded, rule: str, p_value: float, fault: str) -> Iterator[Finding]:
    if p_value < limits.IMPLAUSIBLE:
        yield recorded.finding(rule, f"{fault}. The p-value is under {max(p_value, 1e-30):.0e}.")
