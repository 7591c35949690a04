"""The guard: it stops a run whose numbers can no longer be trusted, before they reach the weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from reasoning_grpo.config.rounding import ROUNDING, UNQUANTIZED, lowest_rounding
from reasoning_grpo.config.schema import RolloutConfig
from reasoning_grpo.errors import RunFailed


@dataclass(frozen=True)
class Guard:
    mismatch_limit: float  # on a step's mean |trainer − engine| log-prob, in nats per token
    engine_precisions: Mapping[str, str] = field(default_factory=dict)  # by part, where the engine's is lower

    @classmethod
    def of(
        cls,
        rollout: RolloutConfig,
        precision: str,
        is_moe: bool = False,
        engine_precisions: Mapping[str, str] | None = None,
    ) -> Self:
        lowered = engine_precisions or {}
        precisions = [precision, *lowered.values()]
        limit = ROUNDING[lowest_rounding(precisions)].widened(is_moe, precisions).guard_gap
        # A low temperature magnifies the rounding of the logits.
        return cls(rollout.max_logprob_gap or limit * max(1, 0.5 / rollout.temperature), lowered)

    def check_mismatch(self, step: int, mismatch: float) -> None:
        if mismatch <= self.mismatch_limit:  # false for NaN
            return
        fix = ""
        if (cache := self.engine_precisions.get("attn", "fp32")) not in UNQUANTIZED:
            fix = (
                f"First try without the {cache} key-value cache (system.engine_options.kv_cache_dtype), "
                "with which some models, such as Qwen2.5, generate garbage."
            )
        raise RunFailed(
            f"Step {step}: the engine's and the trainer's log-probs differ by {mismatch:.3g} nats per token, past "
            f"the limit of {self.mismatch_limit:g} (rollout.max_logprob_gap). Unless rounding explains that much, "
            "the engine is not running the trainer's model: a weight sync failed, a cache is stale, "
            "or the two compute the model differently.",
            fix,
        )

    def check_gradient(self, step: int, grad_norm: float) -> None:
        if not math.isfinite(grad_norm):
            raise RunFailed(
                f"Step {step}: the gradient is not finite, so the update was not applied. The model has diverged "
                "or a kernel overflowed: lower optimizer.learning_rate, or try system.precision=fp32."
            )
