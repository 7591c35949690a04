"""The token-level GRPO loss.

For a token with advantage A, and its probability π under the policy that is being trained:

    r     = π / π_old                                    π_old is the trainer's policy before the step's first update
    w     = min(π_old / π_engine, importance_cap)        π_engine is the policy that the engine sampled from
    loss  = −w · min(r·A, clip(r, 1 − clip_low, 1 + clip_high)·A) + kl_weight · KL(π ‖ π_reference)

The clipped surrogate is PPO's (Schulman et al. 2017, arXiv:1707.06347), with GRPO's group advantages and KL estimator
(Shao et al. 2024, arXiv:2402.03300). The higher upper clip, and the mean over all of a step's tokens, are DAPO's
(Yu et al. 2025, arXiv:2503.14476). The weight w is truncated importance sampling, as in IMPALA (Espeholt et al. 2018,
arXiv:1802.01561). It corrects for off-policy lag, and for the trainer–engine log-prob mismatch.

Every tensor here has the shape (tokens,): the completion tokens of all samples, end to end, with no padding.
"""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

# Log-ratios are clamped before the exponential: clamping after it leaves a NaN gradient.
MAX_LOG_RATIO = 20.0
LossSums = dict[str, Tensor]  # scalars without gradient, each a sum over the tokens


class TokenTerms(NamedTuple):
    """Each is (tokens,), and 0 outside the mask."""

    loss: Tensor
    clipped: Tensor  # whether the clip removed the token's gradient
    sampling_kl: Tensor  # its term of KL(π_engine ‖ π_old)
    kl: Tensor  # its term of KL(π ‖ π_reference), if the reference policy's log-probs were given


def token_advantages(advantages: Tensor, lengths: Tensor) -> Tensor:
    """Give each completion's advantage to every one of its tokens: (completions,) twice → (tokens,)."""
    if advantages.ndim != 1 or advantages.shape != lengths.shape:
        raise ValueError(
            "advantages and lengths need one value for each completion, "
            f"not shapes {tuple(advantages.shape)} and {tuple(lengths.shape)}"
        )
    return advantages.repeat_interleave(lengths)


def token_terms(
    logprobs: Tensor,
    *,
    old_logprobs: Tensor,
    engine_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    importance_cap: float | None = 2.0,
    kl_weight: float = 0.0,
    reference_logprobs: Tensor | None = None,
) -> TokenTerms:
    """Compute each token's loss by the formula above. The gradient flows through `logprobs` alone."""
    _require_same_shape(
        logprobs,
        old_logprobs=old_logprobs,
        engine_logprobs=engine_logprobs,
        advantages=advantages,
        mask=mask,
        reference_logprobs=reference_logprobs,
    )
    if mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, not {mask.dtype}")
    if kl_weight and reference_logprobs is None:
        raise ValueError("kl_weight needs reference_logprobs")

    def masked(values: Tensor) -> Tensor:
        return torch.where(mask, values, 0)  # and not a product, since 0 × NaN is NaN

    logprobs, advantages = masked(logprobs), masked(advantages)
    old_logprobs, engine_logprobs = masked(old_logprobs.detach()), masked(engine_logprobs.detach())

    ratio = _log_ratio(logprobs, old_logprobs).exp()
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    if importance_cap is not None:
        losses = losses * _log_ratio(old_logprobs, engine_logprobs).exp().clamp(max=importance_cap)
    kl = torch.zeros_like(losses)
    if reference_logprobs is not None:
        kl = kl_estimate(logprobs, masked(reference_logprobs.detach()))
    if kl_weight:
        losses = losses + kl_weight * kl

    clipped = ((advantages > 0) & (ratio > 1 + clip_high)) | ((advantages < 0) & (ratio < 1 - clip_low))
    return TokenTerms(losses, clipped, sampling_kl=kl_estimate(engine_logprobs, old_logprobs), kl=kl)


@overload
def policy_loss(logprobs: Tensor, *, total_tokens: int, with_sums: Literal[False] = False, **inputs: Any) -> Tensor: ...
@overload
def policy_loss(
    logprobs: Tensor, *, total_tokens: int, with_sums: Literal[True], **inputs: Any
) -> tuple[Tensor, LossSums]: ...
def policy_loss(logprobs: Tensor, *, total_tokens: int, with_sums: bool = False, **inputs: Any) -> Any:
    """Return these tokens' share of the loss, a scalar. `inputs` are those of `token_terms`.

    `total_tokens` counts the whole update on all ranks. So the shares add up to the mean over its tokens, however it
    is divided into micro-batches and among ranks. `with_sums` also returns the sums behind the logged metrics.
    """
    if total_tokens < 1:
        raise ValueError(f"total_tokens must be positive, not {total_tokens}")
    terms = token_terms(logprobs, **inputs)
    loss = terms.loss.sum() / total_tokens
    if not with_sums:
        return loss
    per_token = terms._asdict() | {"tokens": inputs["mask"]}
    return loss, {name: values.detach().sum(dtype=torch.float32) for name, values in per_token.items()}


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Return the k3 estimator per token. Over tokens drawn from the first policy, its mean is KL(first ‖ other)."""
    log_ratio = _log_ratio(other_logprobs, logprobs)
    return log_ratio.expm1() - log_ratio


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _require_same_shape(logprobs: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.shape != logprobs.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} and logprobs {tuple(logprobs.shape)}: "
                "give one value for each token, since broadcasting would mix up samples"
            )
