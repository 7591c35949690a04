"""Log-probs of the sampled tokens, without ever holding a tokens × vocabulary matrix."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.training.fsdp.packing import Pack
from reasoning_grpo.training.protocol import LogitsFunction

# Logits alive at once: 128 MiB of fp32 on a CPU, and 1 GiB elsewhere, where launches cost more.
CPU_CHUNK_LOGITS = 2**25
DEVICE_CHUNK_LOGITS = 2**28


def target_logprobs(
    hidden: Tensor, projection: Tensor, predictors: Tensor, targets: Tensor, temperature: float, compiled: bool
) -> Tensor:
    """Return log softmax(hidden[predictor] · projectionᵀ / temperature)[target]: (tokens,).

    `hidden` is (positions, width), and `projection` (vocabulary, width). `predictors`, which are sorted, and `targets`
    are (tokens,).
    """
    device = hidden.device
    chunk_rows = max(1, (CPU_CHUNK_LOGITS if device.type == "cpu" else DEVICE_CHUNK_LOGITS) // len(projection))
    distinct, rows, sizes = plan_chunks(predictors, chunk_rows)
    chunks = zip(
        hidden.index_select(0, to_device(distinct, device)).split(chunk_rows),
        to_device(rows, device).split(sizes),
        to_device(targets, device).split(sizes),
        strict=True,
    )
    # Only the first chunk keeps its softmax. It runs last, so that the backward pass begins by freeing it.
    parts = [
        _ChunkLogprobs.apply(projection, *chunk, temperature, compiled, number == 0)
        for number, chunk in reversed(list(enumerate(chunks)))
    ]
    return torch.cat(parts[::-1])


class _ChunkLogprobs(torch.autograd.Function):
    """Works in one buffer of logits, where autograd would fill five."""

    @staticmethod
    def forward(
        ctx: Any,
        projection: Tensor,
        hidden: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        compiled: bool,
        keep: bool,
    ) -> Tensor:
        # A single row would be compiled apart.
        ctx.kernel = _compiled if compiled and len(hidden) > 1 else lambda function: function
        logprobs = ctx.kernel(_all_logprobs)(hidden, projection, temperature)
        ctx.save_for_backward(projection, hidden, rows, targets, logprobs if keep else None)
        ctx.temperature = temperature
        return logprobs[rows, targets]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        projection, hidden, rows, targets, logprobs = ctx.saved_tensors
        if logprobs is None:
            logprobs = ctx.kernel(_all_logprobs)(hidden, projection, ctx.temperature)
        upstream = upstream / ctx.temperature
        by_row = upstream.new_zeros(len(hidden)).index_put_((rows,), upstream, accumulate=True)
        # A log-prob's gradient in the logits is onehot − softmax. They nearly cancel, so subtract before rounding.
        gradient = ctx.kernel(_scaled_probs)(logprobs, -by_row).index_put_((rows, targets), upstream, accumulate=True)
        gradient = gradient.to(hidden.dtype)
        return gradient.T @ hidden, gradient @ projection, None, None, None, None, None


def map_logit_chunks(pack: Pack, function: LogitsFunction, hidden: Tensor, projection: Tensor) -> Tensor:
    """Apply a function to the logits that predict the pack's targets. Chunks are smaller, to leave it room."""
    device = hidden.device
    logits_per_chunk = (CPU_CHUNK_LOGITS if device.type == "cpu" else DEVICE_CHUNK_LOGITS) // 4
    chunk_rows = max(1, logits_per_chunk // len(projection))
    distinct, rows, sizes = plan_chunks(pack.predictors, chunk_rows)
    states = hidden[distinct.to(device)].split(chunk_rows)
    chunks = zip(states, rows.to(device).split(sizes), pack.targets.to(device).split(sizes), strict=True)
    return torch.cat([function(linear(part, projection).float(), *rest) for part, *rest in chunks])[pack.places]


def plan_chunks(predictors: Tensor, chunk_rows: int) -> tuple[Tensor, Tensor, list[int]]:
    """Return the distinct predictors, each target's row within its chunk of them, and the targets in each chunk."""
    distinct, rows = predictors.unique_consecutive(return_inverse=True)
    return distinct, rows % chunk_rows, torch.bincount(rows // chunk_rows).tolist()


def _all_logprobs(hidden: Tensor, projection: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ projection.T).float()
    if temperature != 1:
        logits /= temperature
    return torch.log_softmax(logits, -1, out=logits)


def _scaled_probs(logprobs: Tensor, scales: Tensor) -> Tensor:
    return logprobs.exp_().mul_(scales[:, None])


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=True)
