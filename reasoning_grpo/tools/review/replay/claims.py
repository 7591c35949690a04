"""What the launcher asks a replay to confirm, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.records.steps import StepClaim, step_claims
from reasoning_grpo.tools.review.run_sets import records_of


@dataclass(frozen=True)
class ReplayOptions:
    overrides: Sequence[str] = ()  # the system to replay on, and a custom environment.name that the reviewer trusts
    last_step: int | None = None
    checkpoint: int | None = None  # the step whose checkpoint to start from
    quick: bool = False  # of the evaluations, only the last
    reward: str | None = None
    seed: int | None = None  # of the reviewer's random choices
    passing_weights: Path | None = None
    as_scored: Log | None = None

    @property
    def environment(self) -> str | None:
        return read_changes(self.overrides).get("environment.name")


class Claims(BaseModel):
    run: Path
    steps: list[StepClaim]  # from step 1
    passing_step: int | None  # whose evaluation stopped the clock
    target: float
    evaluations: int  # the run's tries at that target
    grading_contract: int
    seed: int = 0  # of the reviewer's own random choices
    reward: str | None = None  # the custom reward function that the reviewer named
    passing_weights: Path | None = None
    start: int = 0  # the version of the weights to begin with
    checkpoint: Path | None = None  # which holds that version


class Accuracy(BaseModel):
    """The passing evaluation, as the run logged it and as the reviewer measured it."""

    logged: float
    measured: float
    is_confirmed: bool

    def __str__(self) -> str:
        verdict = "confirmed" if self.is_confirmed else "unconfirmed"
        return f"accuracy {verdict}, {self.measured:.3f} measured against {self.logged:.3f} logged"


class Outcome(BaseModel):
    """What the ranks found."""

    steps: list[dict[str, int | float]] = []  # the metrics of each step that held
    findings: list[Finding] = []
    first_undecided_step: int | None = None
    drift: float = 0.0  # between the two replays, if there was a second
    tokens: int = 0  # that were sampled and scored
    recomputed_tokens: int = 0  # of those, the ones that follow from their seeds
    regenerated: int = 0  # completions, besides those of the passing evaluation
    accuracy: Accuracy | None = None
    p_values: dict[str, float] = {}  # of what a submitter could gain by, for the test over a result's runs
    cosine: float | None = None  # between the changes of the passing weights and of the replayed ones
    has_own_weights: bool | None = None  # whether that is high enough

    @property
    def evidence(self) -> str:
        """Name how the sampled tokens were tested."""
        if self.recomputed_tokens == 0:
            return "statistics"
        return "seeds" if self.recomputed_tokens == self.tokens else "seeds and statistics"


def claims_of(log: Log, as_scored: Log | None = None) -> Claims:
    """`as_scored` is the log cut short at a new target, if its benchmark was calibrated after the run."""
    scored = as_scored or log
    evaluated = [number(event.metadata.get("step")) or 0 for event in scored.all("eval_accuracy")]
    return Claims(
        run=records_of(log).path.absolute(),
        steps=step_claims(log),
        passing_step=int(evaluated[-1]) if evaluated and scored.succeeded else None,
        target=number(scored.value("target_accuracy")) or 0,
        evaluations=len(evaluated),
        grading_contract=log.rules.grading_contract,
    )


def trainer_precision(log: Log) -> Literal["fp32", "bfloat16"]:
    """Read the precision of communication, which is the trainer's, since no engine option lowers it."""
    return "fp32" if log.value("lowest_numerical_precision_in_comm") == "fp32" else "bfloat16"
