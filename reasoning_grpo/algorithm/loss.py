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
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

# Log-ratios are clamped before the exponential: clamping after it leaves a NaN gradient.
MAX_LOG_RATIO = 20.0
LossSums = dict[str, Tensor]  # scalars without gradient, each a sum over the tokens
# One completion's (logprobs, old_logprobs, engine_logprobs, advantages) → its objective per token.
CustomObjective = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` keys of the same names."""

    objective: str | CustomObjective = "clip"
    aggregation: str = "token_mean"
    clip_low: float = 0.2
    clip_high: float = 0.28
    importance_cap: float | None = 2.0
    importance_mask: str | None = None
    importance_bounds: tuple[float, float] | None = None
    kl_weight: float = 0.0
    kl_cap: float | None = None
    kl_gradient: str = "k3"


@dataclass(frozen=True)
class LossInputs:
    """What the loss needs beside the policy's log-probs. The totals count the whole update, on all ranks."""

    old_logprobs: Tensor
    engine_logprobs: Tensor
    advantages: Tensor
    mask: Tensor  # boolean: whether the token is in the loss
    total_tokens: int
    reference_logprobs: Tensor | None = None
    lengths: Sequence[int] | None = None
    total_completions: int = 0
    max_new_tokens: int = 0


def grpo_loss(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, LossSums]:
    """Return these tokens' share of the loss, and the sums behind its metrics. Only `logprobs` gets a gradient.

    The shares add up to the update's loss, however it is divided into micro-batches and among ranks.
    """
    _require_consistent(logprobs, inputs, settings)
    mask, lengths, clip_range = inputs.mask, inputs.lengths, (settings.clip_low, settings.clip_high)

    def masked(values: Tensor) -> Tensor:
        return torch.where(mask, values, 0)  # and not a product, since 0 × NaN is NaN

    logprobs, advantages = masked(logprobs), masked(inputs.advantages)
    old_logprobs, engine_logprobs = masked(inputs.old_logprobs.detach()), masked(inputs.engine_logprobs.detach())
    log_r, log_rho = _log_ratio(logprobs, old_logprobs), _log_ratio(old_logprobs, engine_logprobs)
    clipped = importance_masked = kl_capped = torch.zeros_like(mask)

    if settings.objective == "clip":
        losses, clipped = clipped_objective(log_r.exp(), advantages, *clip_range)
    elif settings.objective == "gspo":
        losses, clipped = clipped_objective(sequence_ratio(log_r, mask, lengths), advantages, *clip_range)
    elif settings.objective == "cispo":
        losses, clipped = cispo_objective(logprobs, log_r.exp(), advantages, *clip_range)
    elif callable(settings.objective):
        parts = (_split(values, lengths) for values in (logprobs, old_logprobs, engine_logprobs, advantages))
        losses = masked(torch.cat(list(map(settings.objective, *parts))))
    else:
        raise ValueError(f"objective must be clip, gspo, cispo or a function, not {settings.objective!r}")

    if settings.importance_mask is not None:
        importance_masked = mask & outside_bounds(log_rho, inputs, settings)
        losses = losses * log_rho.exp().masked_fill(importance_masked, 0)
    elif settings.importance_cap is not None:
        losses = losses * log_rho.exp().clamp(max=settings.importance_cap)

    kl = torch.zeros_like(losses)
    if inputs.reference_logprobs is not None:
        kl = kl_estimate(logprobs, masked(inputs.reference_logprobs.detach()))
    if settings.kl_gradient == "exact":
        kl = kl * log_r.exp()
    if settings.kl_weight and settings.kl_cap is not None:
        losses, kl_capped = losses + settings.kl_weight * kl.clamp(max=settings.kl_cap), kl > settings.kl_cap
    elif settings.kl_weight:
        losses = losses + settings.kl_weight * kl

    losses, denominator = aggregation_terms(losses, inputs, settings.aggregation)
    per_token = {
        "loss": losses * (inputs.total_tokens / denominator),  # so that its sum ÷ total_tokens is the loss
        "clipped": clipped,  # whether the clip removed the token's gradient, or under CISPO bounded it
        "sampling_kl": kl_estimate(engine_logprobs, old_logprobs),
        "kl": kl,  # before the cap
        "importance_masked": importance_masked,
        "kl_capped": kl_capped,
        "tokens": mask,
    }
    sums = {name: values.detach().sum(dtype=torch.float32) for name, values in per_token.items()}
    return losses.sum() / denominator, sums


def policy_loss(logprobs: Tensor, *, with_sums: bool = False, **keywords: Any) -> Any:
    """Return `grpo_loss`'s loss, or `with_sums` its sums too. The keywords are the fields of its two classes."""
    settings = {field.name: keywords.pop(field.name) for field in fields(LossSettings) if field.name in keywords}
    loss, sums = grpo_loss(logprobs, LossInputs(**keywords), LossSettings(**settings))
    return (loss, sums) if with_sums else loss


def token_advantages(advantages: Tensor, lengths: Tensor) -> Tensor:
    """Give each completion's advantage to every one of its tokens: (completions,) twice → (tokens,)."""
    if advantages.ndim != 1 or advantages.shape != lengths.shape:
        raise ValueError(
            "advantages and lengths need one value for each completion, "
            f"not shapes {tuple(advantages.shape)} and {tuple(lengths.shape)}"
        )
    return advantages.repeat_interleave(lengths)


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


def outside_bounds(log_rho: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    """Return whether each token's ρ, or the geometric mean over its completion, lies outside the closed bounds."""
    if settings.importance_mask not in ("token", "sequence") or settings.importance_bounds is None:
        raise ValueError("importance_mask must be token or sequence, and needs importance_bounds")
    if settings.importance_mask == "sequence":
        log_rho = _completion_sums(log_rho, inputs.lengths) / _tokens_in_loss(inputs.mask, inputs.lengths)
    rho, (low, high) = log_rho.exp(), settings.importance_bounds
    return (rho < low) | (rho > high)


def aggregation_terms(losses: Tensor, inputs: LossInputs, aggregation: str) -> tuple[Tensor, int]:
    """Return what the aggregation adds up for each token, and what it divides that sum by."""
    if aggregation == "token_mean":
        denominator = inputs.total_tokens
    elif aggregation == "sequence_mean":
        losses, denominator = losses / _tokens_in_loss(inputs.mask, inputs.lengths), inputs.total_completions
    elif aggregation == "constant":
        denominator = inputs.total_completions * inputs.max_new_tokens
    else:
        raise ValueError(f"aggregation must be token_mean, sequence_mean or constant, not {aggregation!r}")
    if inputs.total_tokens < 1 or denominator < 1:
        raise ValueError(f"total_tokens, and the totals that {aggregation} divides by, must be positive")
    return losses, denominator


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


def _require_consistent(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> None:
    if inputs.mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, not {inputs.mask.dtype}")
    if settings.kl_weight and inputs.reference_logprobs is None:
        raise ValueError("kl_weight needs reference_logprobs")
    for name in ("old_logprobs", "engine_logprobs", "reference_logprobs", "advantages", "mask"):
        if (tensor := getattr(inputs, name)) is not None and tensor.shape != logprobs.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} and logprobs {tuple(logprobs.shape)}: "
                "give one value for each token, since broadcasting would mix up samples"
            )
