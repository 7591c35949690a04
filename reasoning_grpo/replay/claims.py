"""What a run's log claims, and how near a replay must come to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from reasoning_grpo.compliance.audit import logged_attempts
from reasoning_grpo.compliance.findings import Finding
from reasoning_grpo.runs.reading.log import Log, number

CLAIMS, OUTCOME = "claims.json", "outcome.json"  # in the replay's folder


@dataclass(frozen=True)
class Limits:
    """What rounding may explain. docs/replay.md has the measurements."""

    step_gap: float  # mean distance from the engine's log-probs, in nats a token
    answer_gap: float  # the same within one answer
    grad_norm: float  # relative
    near_tie: float  # nats by which a greedy token may trail the best
    seeded_draw: float  # distance of a token's random number from its share of [0, 1]
    count_slack: float  # relative error of an expected count


LIMITS = {
    "fp32": Limits(step_gap=3e-4, answer_gap=3e-3, grad_norm=3e-3, near_tie=0.01, seeded_draw=3e-3, count_slack=0.01),
    "bfloat16": Limits(step_gap=0.1, answer_gap=1.0, grad_norm=0.3, near_tie=1.0, seeded_draw=0.5, count_slack=0.1),
}


class StepClaim(BaseModel):
    step: int
    grad_norm: float | None
    is_evaluated: bool
    has_seeded_draws: bool  # the shipped Transformers engine's draws can be computed again anywhere


class Claims(BaseModel):
    """What the launcher asks the ranks to confirm."""

    run: Path
    steps: list[StepClaim]
    precision: str  # the run's lowest


class Outcome(BaseModel):
    """What they found. They stop at the first false step."""

    precision: str
    steps: list[dict[str, int | float]] = []
    findings: list[Finding] = []


def step_claims(log: Log) -> list[StepClaim]:
    """Those of the steps that follow each other from the first."""
    claims: list[StepClaim] = []
    for attempt, last_step in reversed(logged_attempts(log)):
        evaluated = [event.metadata.get("step") for event in attempt.all("eval_accuracy")]
        is_ours = attempt.value("system.engine") in ("auto", "transformers")
        for event in attempt.all("tracked_stats"):
            step = len(claims) + 1
            if event.metadata.get("step") == step <= (last_step or step) and isinstance(event.value, dict):
                claim = StepClaim(
                    step=step,
                    grad_norm=number(event.value.get("grad_norm")),
                    is_evaluated=step in evaluated,
                    has_seeded_draws=is_ours and attempt.value("generation_backend") == "transformers",
                )
                claims.append(claim)
    return claims


def trainer_precision(log: Log) -> Literal["fp32", "bfloat16"]:
    """No engine option lowers that of communication."""
    return "fp32" if log.value("lowest_numerical_precision_in_comm") == "fp32" else "bfloat16"


def lowest_precision(log: Log) -> str:
    keys = [f"lowest_numerical_precision_in_{part}" for part in ("linear", "attn", "comm")]
    logged = [attempt.value(key) for attempt, _ in logged_attempts(log) for key in keys]
    return "fp32" if all(one == "fp32" for one in logged) else "bfloat16"
