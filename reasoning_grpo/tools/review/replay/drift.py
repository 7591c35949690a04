"""Tell drift from forgery. docs/reviewing.md explains the method.

A replay's weights drift from the run's, since rounding differences grow with every update. So a fixed limit would
accuse every honest run that is long enough. But drift grows gradually, and it shows in the recorded log-probs.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from reasoning_grpo.tools.review.replay.scoring import Tally

STRICT_STEPS = 16  # after known weights, in which drift excuses nothing
GRADIENT_FACTOR = 300  # one token that crosses a clip bound changes a gradient by much more than it does a log-prob
JUMP_NATS, JUMP_STEPS = 0.2, 3  # the most that an update of one token moves the log-probs, and how soon that shows
NOISE_QUANTILE, NOISE_FACTOR = 0.999, 5  # a token is far off at this many times that quantile of the mismatch
ADDED_NOISE_FACTOR = 20  # drift is largest in the logits that are seldom drawn, and so seldom recorded
# The share of tokens that may be far off. In low precision, a near-tie in an MoE router often goes the other way.
OUTLIER_SHARE, ROUTED_OUTLIER_SHARE = 5e-5, 5e-3


@dataclass
class Levels:
    """How far the weights are apart by two measures, each as a multiple of its limit."""

    mismatch: float = 0.0
    gradient: float = 0.0

    @property
    def are_exceeded(self) -> bool:
        return max(self.mismatch, self.gradient) > 1


@dataclass
class Outliers:
    """An allowance of tokens that may be far off, as long as they are isolated."""

    share: float
    tokens: float
    used: int = 0

    def excuse(self, suspects: list[Tensor]) -> bool:
        """Excuse all the suspect tokens or none. There is a mask of shape (tokens,) per completion."""
        counts = [int(mask.sum()) for mask in suspects]
        most = [1 + len(mask) * max(0.01, 10 * self.share) for mask in suspects]
        are_isolated = all(count <= limit for count, limit in zip(counts, most, strict=True))
        if excused := are_isolated and self.used + sum(counts) <= self.share * self.tokens:
            self.used += sum(counts)
        return excused


@dataclass
class Drift:
    """What the steps so far have shown."""

    outliers: Outliers
    max_growth: float
    steps: int = 0
    levels: Levels = field(default_factory=Levels)  # the highest of any step
    noise: float = 0.0  # the size of the larger errors in a token's log-prob, in nats
    rounding_noise: float = 0.0  # the same in the first step, whose weights are known
    jumps: dict[int, float] = field(default_factory=dict)  # by step, the level that a near-tie in its updates explains
    tally: Tally = field(default_factory=lambda: Tally(torch.zeros(()), torch.zeros(())))
    shortfall_counts: Tensor = field(default_factory=lambda: torch.zeros(2))

    def see(self, mismatches: Tensor) -> None:
        rank = max(1, min(int(NOISE_QUANTILE * len(mismatches)), len(mismatches) - 2))
        self.noise = max(self.noise, mismatches.abs().nan_to_num(0, 0).kthvalue(rank).values.item())
        if not self.steps:
            self.rounding_noise = self.noise

    @property
    def added_noise(self) -> float:
        """The part of the noise that comes from differing weights."""
        return max(0.0, self.noise - 2 * self.rounding_noise)

    def tolerance(self, least: float) -> float:
        """Return the error, in nats, past which a token is far off."""
        return max(least, NOISE_FACTOR * self.noise + ADDED_NOISE_FACTOR * self.added_noise)

    def allow_jump(self, update_tokens: int, mismatch_limit: float) -> None:
        """Allow for one token's part in an update, which is about 1/√tokens of its gradient."""
        self.jumps[self.steps] = JUMP_NATS / math.sqrt(update_tokens) / mismatch_limit

    def explains(self, step: Levels) -> bool:
        """Say whether drift may have taken a step this far."""
        # An error in one update's gradient shows in the next step's log-probs.
        so_far = max(self.levels.mismatch, min(self.levels.gradient, 1))
        jump = max(self.jumps.get(self.steps - age, 0) for age in range(JUMP_STEPS))
        is_gradual = step.mismatch <= max(1, jump, self.max_growth * so_far)
        follows_mismatch = step.gradient <= max(1, jump, GRADIENT_FACTOR * max(so_far, step.mismatch))
        return self.steps >= STRICT_STEPS and is_gradual and follows_mismatch

    def end_step(self, step: Levels) -> None:
        self.steps += 1
        self.levels = Levels(max(self.levels.mismatch, step.mismatch), max(self.levels.gradient, step.gradient))
