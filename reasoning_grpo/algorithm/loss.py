"""The GRPO loss and its common variants.

For a token with advantage A, and its probability π under the policy that is being trained:

    r    = π / π_old              π_old is the trainer's policy before the step's first update
    ρ    = π_old / π_engine       π_engine is the policy that the engine sampled from
    loss = w · objective + kl_weight · min(KL(π ‖ π_reference), kl_cap)

The objective, where clip(x) keeps x within [1 − clip_low, 1 + clip_high], and sg stops the gradient:

    clip     −min(r·A, clip(r)·A)         PPO (Schulman et al. 2017, arXiv:1707.06347)
    gspo     −min(s·A, clip(s)·A)         s = exp(the completion's mean log r) (Zheng et al. 2025, arXiv:2507.18071)
    cispo    −sg(clip(r)) · A · log π     (MiniMax 2025, arXiv:2506.13585)

The importance weight w corrects for off-policy lag, and for the trainer–engine log-prob mismatch:

    neither          1
    importance_cap   min(ρ, the cap)                       IMPALA (Espeholt et al. 2018, arXiv:1802.01561)
    token mask       ρ if it is within the bounds, or 0    IcePop (Ling Team 2025, arXiv:2510.18855)
    sequence mask    ρ if exp(the completion's mean log ρ) is within the bounds, or 0

The aggregation turns the tokens' losses into the loss of an update:

    token_mean       the mean over all tokens                       DAPO (Yu et al. 2025, arXiv:2503.14476)
    sequence_mean    the mean over completions of their own means   GRPO (Shao et al. 2024, arXiv:2402.03300)
    constant         the sum ÷ (completions × the length limit)     Dr. GRPO (Liu et al. 2025, arXiv:2503.20783)

The separate upper clip is DAPO's. The KL term is GRPO's k3 estimator, with d = log π − log π_reference:

    k3       exp(−d) + d − 1   Its gradient, 1 − exp(−d), is not that of the KL.
    exact    r · k3            Its gradient is r·d, whose mean is the KL's (DeepSeek 2025, arXiv:2512.02556).

Every tensor here has the shape (tokens,): the completion tokens of all samples, end to end, with no padding.
`lengths` gives each completion's number of tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

# Log-ratios are clamped before the exponential: clamping after it leaves a NaN gradient.
MAX_LOG_RATIO = 20.0
LossSums = dict[str, Tensor]  # scalars without gradient, each a sum over the tokens
# One completion's (logprobs, old_logprobs, engine_logprobs, advantages) → its objective per token.
CustomObjective = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class TokenTerms(NamedTuple):
    """Each is (tokens,), and 0 outside the mask."""

    loss: Tensor
    clipped: Tensor  # whether the clip removed the token's gradient, or under CISPO bounded it
    sampling_kl: Tensor  # its term of KL(π_engine ‖ π_old)
    kl: Tensor  # its term of KL(π ‖ π_reference) before the cap, if the reference policy's log-probs were given
    importance_masked: Tensor  # whether the importance mask removed its objective
    kl_capped: Tensor  # whether the cap removed the gradient of its KL term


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
    lengths: Sequence[int] | None = None,
    objective: str | CustomObjective = "clip",
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    importance_cap: float | None = 2.0,
    importance_mask: str | None = None,
    importance_bounds: tuple[float, float] | None = None,
    kl_weight: float = 0.0,
    kl_cap: float | None = None,
    kl_gradient: str = "k3",
    reference_logprobs: Tensor | None = None,
) -> TokenTerms:
    """Compute each token's loss by the formulas above. The gradient flows through `logprobs` alone."""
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

    log_r, log_rho = _log_ratio(logprobs, old_logprobs), _log_ratio(old_logprobs, engine_logprobs)
    never = torch.zeros_like(mask)

    if objective == "clip":
        losses, clipped = clipped_objective(log_r.exp(), advantages, clip_low, clip_high)
    elif objective == "gspo":
        losses, clipped = clipped_objective(sequence_ratio(log_r, mask, lengths), advantages, clip_low, clip_high)
    elif objective == "cispo":
        losses, clipped = cispo_objective(logprobs, log_r.exp(), advantages, clip_low, clip_high)
    elif callable(objective):
        parts = (_split(values, lengths) for values in (logprobs, old_logprobs, engine_logprobs, advantages))
        losses, clipped = masked(torch.cat(list(map(objective, *parts)))), never
    else:
        raise ValueError(f"objective must be clip, gspo, cispo or a function, not {objective!r}")

    importance_masked = never
    if importance_mask is not None:
        importance_masked = mask & outside_bounds(log_rho, importance_mask, importance_bounds, mask, lengths)
        losses = losses * log_rho.exp().masked_fill(importance_masked, 0)
    elif importance_cap is not None:
        losses = losses * log_rho.exp().clamp(max=importance_cap)

    kl, kl_capped = torch.zeros_like(losses), never
    if reference_logprobs is not None:
        kl = kl_estimate(logprobs, masked(reference_logprobs.detach()))
    if kl_gradient == "exact":
        kl = kl * log_r.exp()
    if kl_weight and kl_cap is not None:
        losses, kl_capped = losses + kl_weight * kl.clamp(max=kl_cap), kl > kl_cap
    elif kl_weight:
        losses = losses + kl_weight * kl

    return TokenTerms(losses, clipped, kl_estimate(engine_logprobs, old_logprobs), kl, importance_masked, kl_capped)


def clipped_objective(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """Return PPO's objective per token, and whether the clip removed the token's gradient."""
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    return losses, ((advantages > 0) & (ratio > 1 + clip_high)) | ((advantages < 0) & (ratio < 1 - clip_low))


def sequence_ratio(log_r: Tensor, mask: Tensor, lengths: Sequence[int] | None) -> Tensor:
    """Return GSPO's s for each token, in the paper's token form, so that a token's weight w scales its own gradient."""
    log_s = _completion_sums(log_r.detach(), lengths) / _tokens_in_loss(mask, lengths)
    return (log_s + (log_r - log_r.detach())).exp()


def cispo_objective(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Return CISPO's objective per token, and whether its ratio was clipped. Such a token keeps a gradient."""
    weight = ratio.detach().clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, weight != ratio


def outside_bounds(
    log_rho: Tensor, level: str, bounds: tuple[float, float] | None, mask: Tensor, lengths: Sequence[int] | None
) -> Tensor:
    """Return whether each token's ρ, or the geometric mean over its completion, lies outside the closed bounds."""
    if level not in ("token", "sequence") or bounds is None:
        raise ValueError("importance_mask must be token or sequence, and needs importance_bounds")
    if level == "sequence":
        log_rho = _completion_sums(log_rho, lengths) / _tokens_in_loss(mask, lengths)
    rho = log_rho.exp()
    return (rho < bounds[0]) | (rho > bounds[1])


@overload
def policy_loss(logprobs: Tensor, *, total_tokens: int, with_sums: Literal[False] = False, **inputs: Any) -> Tensor: ...
@overload
def policy_loss(
    logprobs: Tensor, *, total_tokens: int, with_sums: Literal[True], **inputs: Any
) -> tuple[Tensor, LossSums]: ...
def policy_loss(
    logprobs: Tensor,
    *,
    total_tokens: int,
    with_sums: bool = False,
    aggregation: str = "token_mean",
    total_completions: int = 0,
    max_new_tokens: int = 0,
    **inputs: Any,
) -> Any:
    """Return these tokens' share of the loss, a scalar. `inputs` are those of `token_terms`.

    The totals count the whole update on all ranks. So the shares add up to its loss, however it is divided into
    micro-batches and among ranks. `with_sums` also returns the sums behind the logged metrics.
    """
    terms = token_terms(logprobs, **inputs)
    if aggregation == "token_mean":
        losses, denominator = terms.loss, total_tokens
    elif aggregation == "sequence_mean":
        losses, denominator = terms.loss / _tokens_in_loss(inputs["mask"], inputs.get("lengths")), total_completions
    elif aggregation == "constant":
        losses, denominator = terms.loss, total_completions * max_new_tokens
    else:
        raise ValueError(f"aggregation must be token_mean, sequence_mean or constant, not {aggregation!r}")
    if total_tokens < 1 or denominator < 1:
        raise ValueError(f"total_tokens, and the totals that {aggregation} divides by, must be positive")
    loss = losses.sum() / denominator
    if not with_sums:
        return loss
    # Under any aggregation, the sum named "loss" ÷ total_tokens is the loss.
    per_token = terms._asdict() | {"loss": losses * (total_tokens / denominator), "tokens": inputs["mask"]}
    return loss, {name: values.detach().sum(dtype=torch.float32) for name, values in per_token.items()}


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Return the k3 estimator per token. Over tokens drawn from the first policy, its mean is KL(first ‖ other)."""
    log_ratio = _log_ratio(other_logprobs, logprobs)
    return log_ratio.expm1() - log_ratio


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _split(values: Tensor, lengths: Sequence[int] | None) -> Sequence[Tensor]:
    if lengths is None or sum(lengths) != len(values):
        raise ValueError(f"this variant needs the completions' lengths, which must add up to the {len(values)} tokens")
    return values.split(list(lengths))


def _completion_sums(values: Tensor, lengths: Sequence[int] | None) -> Tensor:
    """Give each token the sum over its completion. On a GPU, `index_add` would round differently in each run."""
    return torch.cat([part.sum().expand_as(part) for part in _split(values, lengths)])


def _tokens_in_loss(mask: Tensor, lengths: Sequence[int] | None) -> Tensor:
    """Give each token its completion's number of unmasked tokens, and at least 1."""
    return _completion_sums(mask, lengths).clamp(min=1)


def _require_same_shape(logprobs: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.shape != logprobs.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} and logprobs {tuple(logprobs.shape)}: "
                "give one value for each token, since broadcasting would mix up samples"
            )
