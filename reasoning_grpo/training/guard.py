"""The guard: it stops a run whose numbers can no longer be trusted, before they reach the weights."""

import math
from dataclasses import dataclass
from typing import Self

from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.config.schema import RolloutConfig
from reasoning_grpo.errors import RunFailed


@dataclass(frozen=True)
class Guard:
    mismatch_limit: float  # on the mean |trainer − engine| log-prob, in nats per token

    @classmethod
    def of(cls, rollout: RolloutConfig, precision: str) -> Self:
        # A low temperature magnifies the rounding of the logits.
        return cls(rollout.max_logprob_gap or ROUNDING[precision].guard_gap * max(1, 0.5 / rollout.temperature))

    def check(self, step: int, mismatch: float, grad_norm: float) -> None:
        if not mismatch <= self.mismatch_limit:  # true of NaN too
            raise RunFailed(
                f"Step {step}: the engine's and the trainer's log-probs differ by {mismatch:.3g} nats per token, past "
                f"the limit of {self.mismatch_limit:g} (rollout.max_logprob_gap). Unless rounding explains that much, "
                "the engine is not running the trainer's model: a weight sync failed, a cache is stale, "
                "or the two compute the model differently."
            )
        if not math.isfinite(grad_norm):
            raise RunFailed(
                f"Step {step}: the gradient is not finite, so the update was not applied. The model has diverged "
                "or a kernel overflowed: lower optimizer.learning_rate, or try system.precision=fp32."
            )
