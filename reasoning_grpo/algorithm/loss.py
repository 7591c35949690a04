"""The token-level GRPO objective."""

import torch
from torch import Tensor

# Log-ratios are clamped before the exponential: clamping after it leaves a NaN gradient.
MAX_LOG_RATIO = 20.0


def token_advantages(advantages: Tensor, lengths: Tensor) -> Tensor:
    """Give each completion's advantage to every one of its tokens, laid end to end."""
    if advantages.ndim != 1 or advantages.shape != lengths.shape:
        raise ValueError(
            "advantages and lengths need one value for each completion, "
            f"not shapes {tuple(advantages.shape)} and {tuple(lengths.shape)}"
        )
    return advantages.repeat_interleave(lengths)


def policy_loss(
    logprobs: Tensor,
    *,
    old_logprobs: Tensor,
    engine_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    total_tokens: int,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    importance_cap: float | None = 2.0,
    kl_weight: float = 0.0,
    reference_logprobs: Tensor | None = None,
) -> Tensor:
    """These tokens' share of the step's loss. Every tensor has one value for each token.

    `total_tokens` counts the whole step on all ranks, so the shares add up to a mean over tokens
    however the step is divided. `old_logprobs` are the trainer's before the step's first update.
    """
    per_token = {
        "old_logprobs": old_logprobs,
        "engine_logprobs": engine_logprobs,
        "advantages": advantages,
        "mask": mask,
        "reference_logprobs": reference_logprobs,
    }
    for name, tensor in per_token.items():
        if tensor is not None and tensor.shape != logprobs.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} and logprobs {tuple(logprobs.shape)}: "
                "give one value for each token, since broadcasting would mix up samples"
            )
    if mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, not {mask.dtype}")
    if total_tokens < 1:
        raise ValueError(f"total_tokens must be positive, not {total_tokens}")

    def log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
        # Masked by selection, not multiplication: 0 × NaN is NaN.
        return torch.where(mask, numerator - denominator, 0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    advantages = torch.where(mask, advantages, 0)
    ratio = log_ratio(logprobs, old_logprobs.detach()).exp()
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    if importance_cap is not None:
        losses = losses * log_ratio(old_logprobs, engine_logprobs).detach().exp().clamp(max=importance_cap)
    if kl_weight:
        if reference_logprobs is None:
            raise ValueError("kl_weight needs reference_logprobs")
        drift = log_ratio(reference_logprobs.detach(), logprobs)
        losses = losses + kl_weight * (drift.expm1() - drift)
    return losses.sum() / total_tokens


def clipped_tokens(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """Those whose gradient the clip removes."""
    ratio = (logprobs - old_logprobs).exp()
    return ((advantages > 0) & (ratio > 1 + clip_high)) | ((advantages < 0) & (ratio < 1 - clip_low))


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """For tokens drawn from the first policy, terms whose mean is its KL divergence from the other."""
    drift = (other_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return drift.expm1() - drift
