"""Stops a run whose numbers can no longer be trusted, before they reach the weights."""

import math

import torch

from reasoning_grpo.errors import RunFailed

# The mean gap that rounding may explain, in nats a token.
GAP_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def gap_limit(dtype: torch.dtype, temperature: float) -> float:
    """A low temperature magnifies the rounding of the logits."""
    return GAP_LIMITS[dtype] * max(1, 0.5 / temperature)


def require_agreement(step: int, gap: float, limit: float) -> None:
    if not gap <= limit:  # true of NaN too
        raise RunFailed(
            f"Step {step}: the engine's and the trainer's log-probs differ by {gap:.3g} nats a token, past the "
            f"limit of {limit:g} (rollout.max_logprob_gap). Unless rounding explains that much, "
            "the engine is not running the trainer's model: a weight sync failed, a cache is stale, "
            "or the two compute the model differently."
        )


def require_finite(step: int, grad_norm: float) -> None:
    if not math.isfinite(grad_norm):
        raise RunFailed(
            f"Step {step}: the gradient is not finite, so the update was not applied. The model has diverged "
            "or a kernel overflowed: lower optimizer.learning_rate, or try system.precision=fp32."
        )
