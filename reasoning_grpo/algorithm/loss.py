"""The token-level GRPO objective."""

from typing import NamedTuple

import torch
from torch import Tensor

# Log-ratios are clamped before the exponential: clamping after it leaves a NaN gradient.
MAX_LOG_RATIO = 20.0


class TokenTerms(NamedTuple):
    """Each has a value for each token, which is 0 outside the mask."""

    loss: Tensor
    clipped: Tensor  # whether the clip removed its gradient
    sampling_kl: Tensor  # its term of the KL from the engine to the trainer
    kl: Tensor  # its term of the KL to the starting model, if that was given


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
    if total_tokens < 1:
        raise ValueError(f"total_tokens must be positive, not {total_tokens}")
    terms = token_terms(
        logprobs,
        old_logprobs=old_logprobs,
        engine_logprobs=engine_logprobs,
        advantages=advantages,
        mask=mask,
        clip_low=clip_low,
        clip_high=clip_high,
        importance_cap=importance_cap,
        kl_weight=kl_weight,
        reference_logprobs=reference_logprobs,
    )
    return terms.loss.sum() / total_tokens


def token_terms(
    logprobs: Tensor,
    *,
    old_logprobs: Tensor,
    engine_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float,
    clip_high: float,
    importance_cap: float | None,
    kl_weight: float,
    reference_logprobs: Tensor | None,
) -> TokenTerms:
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
    if kl_weight and reference_logprobs is None:
        raise ValueError("kl_weight needs reference_logprobs")

    def masked(values: Tensor) -> Tensor:
        return torch.where(mask, values, 0)  # and not a product, since 0 × NaN is NaN

    now = masked(logprobs)
    old, engine = (masked(one.detach()) for one in (old_logprobs, engine_logprobs))
    advantages = masked(advantages)
    ratio = _log_ratio(now, old).exp()
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    if importance_cap is not None:
        losses = losses * _log_ratio(old, engine).exp().clamp(max=importance_cap)
    kl = torch.zeros_like(losses)
    if reference_logprobs is not None:
        kl = kl_estimate(now, masked(reference_logprobs.detach()))
    if kl_weight:
        losses = losses + kl_weight * kl
    clipped = clipped_tokens(now.detach(), old, advantages, clip_low, clip_high)
    return TokenTerms(losses, clipped, sampling_kl=kl_estimate(engine, old), kl=kl)


def clipped_tokens(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """Those whose gradient the clip removes."""
    ratio = (logprobs - old_logprobs).exp()
    return ((advantages > 0) & (ratio > 1 + clip_high)) | ((advantages < 0) & (ratio < 1 - clip_low))


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """For tokens drawn from the first policy, terms whose mean is its KL divergence from the other."""
    drift = _log_ratio(other_logprobs, logprobs)
    return drift.expm1() - drift


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
