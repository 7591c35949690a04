"""Log-probs of the sampled tokens, without ever holding a tokens × vocabulary matrix."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.training.fsdp.packing import Pack
from reasoning_grpo.training.protocol import LogitsFunction

# Logits alive at once: 64 MiB of fp32 on a CPU, and 1 GiB elsewhere, where launches cost more.
CPU_CHUNK_LOGITS = 2**24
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
    *earlier, last = zip(
        hidden.index_select(0, to_device(distinct, device)).split(chunk_rows),
        to_device(rows, device).split(sizes),
        to_device(targets, device).split(sizes),
        strict=True,
    )

    def compute(rows_of_hidden: Tensor, *rest: Any) -> Tensor:
        # A single row would be compiled apart.
        kernel = _compiled_chunk_logprobs() if compiled and len(rows_of_hidden) > 1 else _chunk_logprobs
        return kernel(rows_of_hidden, *rest)

    # The backward pass recomputes each chunk's logits, except those of the last, where it begins.
    parts = [
        checkpoint(compute, *chunk, projection, temperature, use_reentrant=False, preserve_rng_state=False)
        for chunk in earlier
    ]
    return torch.cat([*parts, compute(*last, projection, temperature)])


def map_logit_chunks(pack: Pack, function: LogitsFunction, hidden: Tensor, projection: Tensor) -> Tensor:
    """Apply a function to the logits that predict the pack's targets. Chunks are smaller, to leave it room."""
    device = hidden.device
    logits_per_chunk = CPU_CHUNK_LOGITS // 2 if device.type == "cpu" else DEVICE_CHUNK_LOGITS // 4
    chunk_rows = max(1, logits_per_chunk // len(projection))
    distinct, rows, sizes = plan_chunks(pack.predictors, chunk_rows)
    states = hidden[distinct.to(device)].split(chunk_rows)
    chunks = zip(states, rows.to(device).split(sizes), pack.targets.to(device).split(sizes), strict=True)
    return torch.cat([function(linear(part, projection).float(), *rest) for part, *rest in chunks])[pack.places]


def plan_chunks(predictors: Tensor, chunk_rows: int) -> tuple[Tensor, Tensor, list[int]]:
    """Return the distinct predictors, each target's row within its chunk of them, and the targets in each chunk."""
    distinct, rows = predictors.unique_consecutive(return_inverse=True)
    return distinct, rows % chunk_rows, torch.bincount(rows // chunk_rows).tolist()


def _chunk_logprobs(hidden: Tensor, rows: Tensor, targets: Tensor, projection: Tensor, temperature: float) -> Tensor:
    logits = hidden @ projection.T
    if temperature != 1:
        logits = logits.float() / temperature
    return logits.log_softmax(-1, dtype=torch.float32)[rows, targets]


@cache
def _compiled_chunk_logprobs() -> Callable[..., Tensor]:
    return torch.compile(_chunk_logprobs, dynamic=True)
