"""The benchmark's mathematics, written plainly for an unmodified Transformers model.

It shares no code with our trainer. The example trainer is built on it, and it is the yardstick of `doctor` and of
the tests.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reasoning_grpo.records import Sample


def logprobs(model: Any, samples: Sequence[Sample], temperature: float) -> Tensor:
    """Those of the completions' tokens, end to end."""
    rows = [torch.tensor(sample.prompt_ids + sample.completion.token_ids) for sample in samples]
    ids = pad_sequence(rows, batch_first=True).to(model.device)  # on the right, where no real token sees it
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits.float() / temperature
    of_next = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    spans = [slice(len(sample.prompt_ids) - 1, len(row) - 1) for sample, row in zip(samples, rows, strict=True)]
    return torch.cat([own[span] for own, span in zip(of_next, spans, strict=True)])


def token_losses(
    now: Tensor, old: Tensor, engine: Tensor, reference: Tensor | None, advantages: Tensor, settings: Any
) -> Tensor:
    """The first four are log-probs: the model's, before the step's first update, the engine's and the starting model's.

    `settings` is the config's `loss` section.
    """
    ratio = torch.exp(now - old)
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    losses = -torch.minimum(ratio * advantages, clipped * advantages)
    if settings.importance_cap is not None:
        losses = losses * torch.exp(old - engine).clamp(max=settings.importance_cap)
    if reference is not None:
        losses = losses + settings.kl_weight * (torch.exp(reference - now) - (reference - now) - 1)
    return losses
