"""What a run's log claims about each step, and what a replay of those steps finds."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from reasoning_grpo.config.engine_options import speculates_with
from reasoning_grpo.config.rounding import Rounding
from reasoning_grpo.config.rules import PRECISIONS
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.audit.run_audit import logged_attempts
from reasoning_grpo.tools.review.run_sets import records_of

# How a token follows from its seed: by algorithm/sampling.py, or as the Transformers engine drew before that rule.
DrawRule = Literal["gumbel", "inverse_cdf"]


class StepClaim(BaseModel):
    step: int
    grad_norm: float | None
    tokens: float  # in its completions
    is_evaluated: bool
    draw_rule: DrawRule | None  # of the engine that generated during the step. It can only add to what is tested.
    speculates: bool  # then some tokens follow the rule, and the rest need not


class Claims(BaseModel):
    """What the launcher asks the ranks to confirm."""

    run: Path
    steps: list[StepClaim]  # from step 1
    precisions: list[str]  # of all parts of the run
    widens_mismatch: bool  # as the run's rules say
    tokens: float  # in the whole run's completions
    start: int = 0  # the version of the weights to begin with
    checkpoint: Path | None = None  # which holds that version


class Outcome(BaseModel):
    """What the ranks found. They stop at the first false step."""

    precision: str
    limits: Rounding
    steps: list[dict[str, int | float]] = []
    findings: list[Finding] = []
    first_undecided_step: int | None = None
    tokens: int = 0  # that were sampled and scored
    recomputed_tokens: int = 0  # of those, the ones whose draws were recomputed from their seeds
    outliers: int = 0  # tokens that were far off, and were let pass

    @property
    def evidence(self) -> str:
        """Name how the sampled tokens were tested."""
        if self.recomputed_tokens == 0:
            return "statistics"
        return "seeds" if self.recomputed_tokens == self.tokens else "seeds and statistics"


def claims_of(log: Log) -> Claims:
    steps = _step_claims(log)
    return Claims(
        run=records_of(log).path.absolute(),
        steps=steps,
        precisions=[str(attempt.value(key)) for attempt, _ in logged_attempts(log) for key in PRECISIONS],
        widens_mismatch=log.rules.widens_mismatch,
        tokens=sum(step.tokens for step in steps),
    )


def _step_claims(log: Log) -> list[StepClaim]:
    """Return the claims of the consecutive steps from step 1, over all attempts of a resumed run."""
    claims: list[StepClaim] = []
    for attempt, last_step in reversed(logged_attempts(log)):
        evaluated = [event.metadata.get("step") for event in attempt.all("eval_accuracy")]
        draw_rule, options = _draw_rule(attempt), attempt.value("system.engine_options")
        speculates = isinstance(options, dict) and speculates_with(options)
        for event in attempt.all("tracked_stats"):
            step = len(claims) + 1
            if event.metadata.get("step") == step <= (last_step or step) and isinstance(event.value, dict):
                count, length = (number(event.value.get(name)) or 0 for name in ("candidates", "completion_length"))
                claim = StepClaim(
                    step=step,
                    grad_norm=number(event.value.get("grad_norm")),
                    tokens=count * length,
                    is_evaluated=step in evaluated,
                    draw_rule=draw_rule,
                    speculates=speculates and attempt.value("submission_division") == "open",
                )
                claims.append(claim)
    return claims


def _draw_rule(log: Log) -> DrawRule | None:
    engine, backend = log.value("system.engine"), log.value("generation_backend")
    if engine == "transformers" or (engine == "auto" and backend != "vllm"):
        return "gumbel" if log.rules.defines_sampling else "inverse_cdf"
    return "gumbel" if log.value("follows_sampling_rule") is True else None


def trainer_precision(log: Log) -> Literal["fp32", "bfloat16"]:
    """Read the precision of communication, which is the trainer's, since no engine option lowers it."""
    return "fp32" if log.value("lowest_numerical_precision_in_comm") == "fp32" else "bfloat16"
