"""What a run's log claims about each step, and what a replay of those steps finds."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from reasoning_grpo.config.rounding import Rounding
from reasoning_grpo.config.rules import PRECISIONS
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.audit import logged_attempts


class StepClaim(BaseModel):
    step: int
    grad_norm: float | None
    is_evaluated: bool
    # Whether the Transformers engine generated during the step. Its random draws can be recomputed anywhere.
    has_seeded_draws: bool


class Claims(BaseModel):
    """What the launcher asks the ranks to confirm."""

    run: Path
    steps: list[StepClaim]
    precisions: list[str]  # of all parts of the run
    widens_mismatch: bool  # as the run's rules say


class Outcome(BaseModel):
    """What the ranks found. They stop at the first false step."""

    precision: str
    limits: Rounding
    steps: list[dict[str, int | float]] = []
    findings: list[Finding] = []


def step_claims(log: Log) -> list[StepClaim]:
    """Return the claims of the consecutive steps from step 1, over all attempts of a resumed run."""
    claims: list[StepClaim] = []
    for attempt, last_step in reversed(logged_attempts(log)):
        evaluated = [event.metadata.get("step") for event in attempt.all("eval_accuracy")]
        engine, backend = attempt.value("system.engine"), attempt.value("generation_backend")
        is_seeded = engine == "transformers" or (engine == "auto" and backend != "vllm")
        for event in attempt.all("tracked_stats"):
            step = len(claims) + 1
            if event.metadata.get("step") == step <= (last_step or step) and isinstance(event.value, dict):
                claim = StepClaim(
                    step=step,
                    grad_norm=number(event.value.get("grad_norm")),
                    is_evaluated=step in evaluated,
                    has_seeded_draws=is_seeded,
                )
                claims.append(claim)
    return claims


def trainer_precision(log: Log) -> Literal["fp32", "bfloat16"]:
    """Read the precision of communication, which is the trainer's, since no engine option lowers it."""
    return "fp32" if log.value("lowest_numerical_precision_in_comm") == "fp32" else "bfloat16"


def logged_precisions(log: Log) -> list[str]:
    return [str(attempt.value(key)) for attempt, _ in logged_attempts(log) for key in PRECISIONS]
