"""Choose a benchmark's target and its first evaluation from its reference runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev

from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import Evaluation
from reasoning_grpo.tools.findings import Finding

STANDARD_ERRORS = 3
MAX_VARIATION = 0.10  # of the samples to converge, as a coefficient of variation
AIMED_VARIATION = MAX_VARIATION / 2  # since a few runs only estimate it


@dataclass(frozen=True)
class Untrained:
    correct: float  # problems solved; with several completions per problem, each counts as a fraction
    problems: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.problems

    @property
    def standard_error(self) -> float:
        """Estimate the error with one success and one failure added, so that it is never 0."""
        rate = (self.correct + 1) / (self.problems + 2)
        return math.sqrt(rate * (1 - rate) / self.problems)

    @property
    def floor(self) -> float:
        """Return the accuracy that a target must exceed, so that chance alone cannot reach it."""
        return self.accuracy + STANDARD_ERRORS * self.standard_error

    def describe(self) -> str:
        return (
            f"The untrained model's accuracy is {self.accuracy:.3f} ({self.correct:g} of {self.problems}), with a "
            f"standard error of {self.standard_error:.3f}. A target must be above {self.floor:.3f}."
        )

    def require_clear_of(self, target: float) -> None:
        if target <= self.floor:
            raise BadInput(
                f"A target of {target:g} is not three standard errors above the untrained model's "
                f"{self.accuracy:.3f}. Choose one above {self.floor:.3f}, or evaluate on more problems."
            )


@dataclass(frozen=True)
class Proposal:
    knee: float  # the mean accuracy where the curve flattens
    past_knee: float  # at the next evaluation
    ceiling: float  # the best accuracy of the worst run

    @property
    def target(self) -> float:
        return math.floor(100 * min(self.past_knee, self.ceiling) + 1e-9) / 100

    def describe(self) -> str:
        text = (
            f"The mean curve has its knee at {self.knee:.3f}, and every run reaches {self.ceiling:.3f}. "
            f"Proposed target: {self.target:g}."
        )
        if self.ceiling < self.knee:
            text += " The worst run holds it below the knee, so consider more max_steps."
        return text


def propose_target(
    untrained: Untrained, curves: Sequence[Sequence[Evaluation]], other_curves: Sequence[Sequence[Evaluation]]
) -> Proposal:
    """Propose a target just past the knee of the mean curve of the runs' best accuracies so far.

    The knee is where that curve lies furthest above the line between its ends. `curves` are the runs at the
    benchmark's batch size, which share one evaluation schedule.
    """
    samples = [point.samples for point in max(curves, key=len)]
    best = [list(accumulate((point.accuracy for point in curve), max)) for curve in curves]
    mean = [fmean(run[min(index, len(run) - 1)] for run in best) for index in range(len(samples))]
    slope = (mean[-1] - untrained.accuracy) / samples[-1]
    knee = max(range(len(samples)), key=lambda index: mean[index] - slope * samples[index])
    ceiling = min(max(point.accuracy for point in curve) for curve in (*curves, *other_curves))
    return Proposal(mean[knee], mean[min(knee + 1, len(mean) - 1)], ceiling)


def propose_first_evaluation(
    target: float, every: int, curves: Sequence[Sequence[Evaluation]], other_curves: Sequence[Sequence[Evaluation]]
) -> int:
    """Propose the earliest start at which the runs' samples hardly vary, or else the one at which they vary least.

    A start counts only if every run still reaches the target from there.
    """
    variations = {}
    for first in sorted({int(point.samples) // every * every for curve in curves for point in curve}):
        needed = [samples_to_target(curve, target, first) for curve in (*curves, *other_curves)]
        if math.inf in needed:
            break
        variations[first] = variation(needed[: len(curves)])
        if variations[first] <= AIMED_VARIATION:
            break
    return min(variations, key=variations.__getitem__, default=0)


def variation(samples: Sequence[float]) -> float:
    return stdev(samples) / fmean(samples)


def variation_findings(samples: Sequence[float], is_proposed: bool) -> Iterator[Finding]:
    """Judge the spread of the samples to converge. A first evaluation that the user chose only gets a warning."""
    if (measured := variation(samples)) > AIMED_VARIATION:
        message = (
            f"The samples to converge vary by {measured:.1%}. The aim is {AIMED_VARIATION:.0%}, and a benchmark may "
            f"have {MAX_VARIATION:.0%}. Try a lower --target, more max_steps or a later first evaluation."
        )
        yield Finding("variation", message, status="failed" if is_proposed and measured > MAX_VARIATION else "warning")


def samples_to_target(curve: Sequence[Evaluation], target: float, first_samples: int = 0) -> float:
    return next(
        (point.samples for point in curve if point.accuracy >= target and point.samples >= first_samples), math.inf
    )


def require_accuracy(target: float | None) -> None:
    if target is not None and not 0 < target <= 1:
        raise BadInput(f"--target is an accuracy above 0 and at most 1, not {target:g}.")
