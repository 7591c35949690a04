"""Tell drift from forgery. docs/reviewing.md explains the method.

A replay's weights drift from the run's, since rounding differences grow with every update. So a fixed limit would
accuse every honest run that is long enough. But drift grows gradually, and it shows in the recorded log-probs.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from reasoning_grpo.tools.review.replay.scoring import Tally

STRICT_STEPS = 16  # after known weights, in which drift excuses nothing
MAX_GROWTH = 10  # of drift within a step. More is a sudden departure.
NOISE_QUANTILE, NOISE_FACTOR = 0.999, 5  # a token is far off at this many times that quantile of the mismatch
# The share of tokens that may be far off. In low precision, a near-tie in an MoE router often goes the other way.
OUTLIER_SHARE, ROUTED_OUTLIER_SHARE = 5e-5, 5e-3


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
    steps: int = 0
    level: float = 0.0  # the largest mismatch or gradient error, as a multiple of its limit
    noise_by_step: list[float] = field(default_factory=lambda: [0.0])  # in nats. The last is the current step's.
    tally: Tally = field(default_factory=lambda: Tally(torch.zeros(()), torch.zeros(())))
    shortfall_counts: Tensor = field(default_factory=lambda: torch.zeros(2))

    def see(self, mismatches: Tensor) -> None:
        rank = max(1, min(int(NOISE_QUANTILE * len(mismatches)), len(mismatches) - 2))
        noise = mismatches.abs().nan_to_num(0, 0).kthvalue(rank).values.item()
        self.noise_by_step[-1] = max(self.noise_by_step[-1], noise)

    @property
    def noise(self) -> float:
        """The size of the larger errors in a token's log-prob, lately."""
        return max(self.noise_by_step[-4:])

    @property
    def added_noise(self) -> float:
        """The part of the noise that the first step's rounding does not explain."""
        return max(0.0, self.noise - 2 * self.noise_by_step[0])

    def tolerance(self, least: float) -> float:
        return max(least, NOISE_FACTOR * self.noise)

    def explains(self, level: float) -> bool:
        """Say whether drift may have taken a step to this multiple of its limits."""
        return self.steps >= STRICT_STEPS and level <= MAX_GROWTH * self.level

    def end_step(self, level: float) -> None:
        self.steps, self.level = self.steps + 1, max(self.level, level)
        self.noise_by_step.append(0.0)
