"""The benchmark's mathematics, written plainly for an unmodified Transformers model.

It shares no code with our trainer or with loss.py. The example trainer is built on it, and `doctor` and the tests
compare every trainer with it.
"""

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
    now: Tensor, old: Tensor, engine: Tensor, reference: Tensor | None, advantages: Tensor, settings: Any
) -> Tensor:
    """Return each token's loss. Every tensor is (tokens,), and `settings` is the config's `loss` section.

    The first four are log-probs: under the policy as it is now, under the policy before the step's first update, from
    the engine, and under the reference policy.
    """
    ratio = torch.exp(now - old)
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    losses = -torch.minimum(ratio * advantages, clipped * advantages)
    if settings.importance_cap is not None:
        losses = losses * torch.exp(old - engine).clamp(max=settings.importance_cap)
    if reference is not None:
        losses = losses + settings.kl_weight * (torch.exp(reference - now) - (reference - now) - 1)
    return losses
