"""Read what a run's log says of each step."""

from pydantic import BaseModel

from reasoning_grpo.config.engine_options import speculates_with
from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.review.audit.run_audit import logged_attempts


class StepClaim(BaseModel):
    step: int
    grad_norm: float | None
    is_evaluated: bool
    follows_rule: bool  # of the engine that generated during the step. It can only add to what is tested.
    speculates: bool  # then some tokens follow the sampling rule, and the rest need not


def step_claims(log: Log) -> list[StepClaim]:
    """Return the claims of the consecutive steps from step 1, over all attempts of a resumed run."""
    claims: list[StepClaim] = []
    for attempt, last_step in reversed(logged_attempts(log)):
        evaluated = [event.metadata.get("step") for event in attempt.all("eval_accuracy")]
        options = attempt.value("system.engine_options")
        speculates = isinstance(options, dict) and speculates_with(options)
        for event in attempt.all("tracked_stats"):
            step = len(claims) + 1
            if event.metadata.get("step") == step <= (last_step or step) and isinstance(event.value, dict):
                claim = StepClaim(
                    step=step,
                    grad_norm=number(event.value.get("grad_norm")),
                    is_evaluated=step in evaluated,
                    follows_rule=attempt.value("follows_sampling_rule") is True,
                    speculates=speculates and attempt.value("submission_division") == "open",
                )
                claims.append(claim)
    return claims
