"""The benchmark's mathematics, written plainly for an unmodified Transformers model.

It shares no code with our trainer or with loss.py. The example trainer is built on it, and `doctor` and the tests
compare every trainer with it.
"""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reasoning_grpo.records import Sample


def logprobs(model: Any, samples: Sequence[Sample], temperature: float) -> Tensor:
    """Return the log-probs of the samples' completion tokens, end to end: (tokens,)."""
    rows = [torch.tensor(sample.prompt_ids + sample.completion.token_ids) for sample in samples]
    ids = pad_sequence(rows, batch_first=True).to(model.device)  # on the right, where no real token sees it
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits.float() / temperature
    next_token = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    spans = [slice(len(sample.prompt_ids) - 1, len(row) - 1) for sample, row in zip(samples, rows, strict=True)]
    return torch.cat([row[span] for row, span in zip(next_token, spans, strict=True)])


def token_losses(
    now: Tensor,
    old: Tensor,
    engine: Tensor,
    reference: Tensor | None,
    advantages: Tensor,
    settings: Any,
    lengths: Sequence[int] | None = None,
) -> Tensor:
    """Return each token's loss. Every tensor is (tokens,), and `settings` is the config's `loss` section.

    The first four are log-probs: under the policy as it is now, under the policy before the step's first update, from
    the engine, and under the reference policy. Without `lengths`, the tokens are those of one completion.
    """
    parts = (values.split(list(lengths or [len(now)])) for values in (now, old, engine, advantages))
    losses = torch.cat([_weighted_objective(settings, *completion) for completion in zip(*parts, strict=True)])
    if reference is not None:
        kl = torch.exp(reference - now) - (reference - now) - 1
        if settings.kl_gradient == "exact":
            kl = kl * torch.exp(now - old)
        losses = losses + settings.kl_weight * (kl if settings.kl_cap is None else kl.clamp(max=settings.kl_cap))
    return losses


def aggregate(losses: Tensor, lengths: Sequence[int], config: Any, loss_tokens: int, loss_samples: int) -> Tensor:
    """Return these completions' share of an update that has so many tokens and samples: (tokens,) → a scalar."""
    if config.loss.aggregation == "sequence_mean":
        return torch.stack([part.mean() for part in losses.split(list(lengths))]).sum() / loss_samples
    if config.loss.aggregation == "constant":
        return losses.sum() / (loss_samples * config.rollout.max_new_tokens)
    return losses.sum() / loss_tokens


def _weighted_objective(settings: Any, now: Tensor, old: Tensor, engine: Tensor, advantages: Tensor) -> Tensor:
    """Return the objective of one completion's tokens, times their importance weights."""
    ratio = torch.exp(now - old)
    if settings.objective == "gspo":
        ratio = torch.exp((now - old).mean()).detach() * ratio / ratio.detach()
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.objective in ("clip", "gspo"):
        losses = -torch.minimum(ratio * advantages, clipped * advantages)
    elif settings.objective == "cispo":
        losses = -clipped.detach() * advantages * now
    else:
        losses = pkgutil.resolve_name(settings.objective)(now, old, engine, advantages, settings)

    weights = torch.exp(old - engine)
    if settings.importance_mask:
        low, high = settings.importance_bounds
        judged = weights if settings.importance_mask == "token" else torch.exp((old - engine).mean())
        return losses * torch.where((low <= judged) & (judged <= high), weights, 0)
    if settings.importance_cap is not None:
        return losses * weights.clamp(max=settings.importance_cap)
    return losses
