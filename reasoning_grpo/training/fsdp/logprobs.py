"""Log-probs of the sampled tokens, from one buffer of logits that the backward pass turns into their gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.training.fsdp.packing import Pack
from reasoning_grpo.training.protocol import LogitsFunction

# The most logits in the buffer, which has the precision of computation: 14,000 tokens of Qwen's on a device.
CPU_CHUNK_LOGITS, DEVICE_CHUNK_LOGITS = 2**25, 2**31
SLICES = 16  # of a full buffer. One at a time passes through fp32.


class Softmax(NamedTuple):
    """The two passes over the logits, (positions, vocabulary). softmax_kernels.py has Triton's twins of them."""

    target_logprobs: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    scale_probs: Callable[[Tensor, Tensor, float], None]


class Chunk(NamedTuple):
    """The targets that one buffer of logits predicts. Each is (targets,)."""

    rows: Tensor
    targets: Tensor
    pairs: Tensor  # the same number for the same row and target, as samples with a common prefix have


def target_logprobs(
    hidden: Tensor, projection: Tensor, predictors: Tensor, targets: Tensor, temperature: float, softmax: Softmax
) -> Tensor:
    """Return log softmax(hidden[predictor] · projectionᵀ / temperature)[target]: (tokens,).

    `hidden` is (positions, width), and `projection` (vocabulary, width). `predictors`, which are sorted, and `targets`
    are (tokens,).
    """
    device, chunk_rows = hidden.device, _rows_per_chunk(hidden, len(projection))
    distinct, chunks = plan_chunks(predictors, targets, chunk_rows)
    states = hidden.index_select(0, to_device(distinct, device)).split(chunk_rows)
    # Only the first chunk keeps its logits. It runs last, so that the backward pass begins by freeing them.
    parts = [
        _ChunkLogprobs.apply(projection, states[number], _on(device, chunks[number]), temperature, softmax, number == 0)
        for number in reversed(range(len(chunks)))
    ]
    return torch.cat(parts[::-1])


class _ChunkLogprobs(torch.autograd.Function):
    """Three matrix products, and a fourth for a chunk that does not keep its logits."""

    @staticmethod
    def forward(
        ctx: Any, projection: Tensor, hidden: Tensor, chunk: Chunk, temperature: float, softmax: Softmax, keep: bool
    ) -> Tensor:
        logits = hidden @ projection.T
        logprobs = softmax.target_logprobs(logits, chunk.rows, chunk.targets, temperature)
        ctx.save_for_backward(projection, hidden, logprobs, logits if keep else None)
        ctx.settings = chunk, temperature, softmax
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        projection, hidden, logprobs, logits = ctx.saved_tensors
        (rows, targets, pairs), temperature, softmax = ctx.settings
        gradient = hidden @ projection.T if logits is None else logits
        upstream = upstream / temperature
        scales = -upstream.new_zeros(len(hidden)).index_put_((rows,), upstream, accumulate=True)
        # A log-prob's gradient in the logits is onehot − softmax.
        softmax.scale_probs(gradient, scales, temperature)
        # At a target the two nearly cancel, so those entries are added in fp32 and rounded once.
        at_targets = torch.empty_like(upstream).index_put_((pairs,), logprobs.exp() * scales[rows])
        gradient[rows, targets] = at_targets.index_put_((pairs,), upstream, accumulate=True)[pairs].to(gradient.dtype)
        return gradient.T @ hidden, gradient @ projection, None, None, None, None


def _plain_target_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    size, logprobs = _rows_per_slice(logits, logits.shape[1]), logits.new_zeros(len(rows), dtype=torch.float32)
    for start in range(0, len(logits), size):
        part = logits[start : start + size]
        picked = _log_softmax(part, temperature)[(rows - start).clamp(0, len(part) - 1), targets]
        logprobs = torch.where(rows >= start, picked, logprobs)  # a later slice replaces those of later rows
    return logprobs


def _plain_scale_probs(logits: Tensor, scales: Tensor, temperature: float) -> None:
    """Overwrite each row with its softmax, times its scale."""
    size = _rows_per_slice(logits, logits.shape[1])
    for part, part_scales in zip(logits.split(size), scales.split(size), strict=True):
        torch.mul(_log_softmax(part, temperature).exp_(), part_scales[:, None], out=part)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    values = logits.to(torch.float32, copy=True)
    if temperature != 1:
        values /= temperature
    return torch.log_softmax(values, -1, out=values)


PLAIN_SOFTMAX = Softmax(_plain_target_logprobs, _plain_scale_probs)


def choose_softmax(device: torch.device, compiled: bool) -> Softmax:
    """No GPU has confirmed the kernels yet, so they wait for system.compile."""
    if not (compiled and device.type == "cuda"):
        return PLAIN_SOFTMAX
    from reasoning_grpo.training.fsdp import softmax_kernels  # only a GPU's torch comes with Triton

    return Softmax(softmax_kernels.target_logprobs, softmax_kernels.scale_probs)


def map_logit_chunks(pack: Pack, function: LogitsFunction, hidden: Tensor, projection: Tensor) -> Tensor:
    """Apply a function to the logits that predict the pack's targets, a slice at a time, to leave it room."""
    size = _rows_per_slice(hidden, len(projection))
    distinct, chunks = plan_chunks(pack.predictors, pack.targets, size)
    parts = [
        function(linear(states, projection).float(), *_on(hidden.device, chunk)[:2])
        for states, chunk in zip(hidden[distinct.to(hidden.device)].split(size), chunks, strict=True)
    ]
    return torch.cat(parts)[pack.places]


def plan_chunks(predictors: Tensor, targets: Tensor, chunk_rows: int) -> tuple[Tensor, list[Chunk]]:
    """Return the distinct predictors, and the targets of each `chunk_rows` of them. All lie on the host."""
    distinct, rows = predictors.unique_consecutive(return_inverse=True)
    sizes = torch.bincount(rows // chunk_rows).tolist()
    chunks = []
    for own_rows, own_targets in zip((rows % chunk_rows).split(sizes), targets.split(sizes), strict=True):
        _, pairs = (own_targets * chunk_rows + own_rows).unique(return_inverse=True)
        chunks.append(Chunk(own_rows, own_targets, pairs))
    return distinct, chunks


def chunk_logits(on_cpu: bool) -> int:
    return CPU_CHUNK_LOGITS if on_cpu else DEVICE_CHUNK_LOGITS


def _rows_per_chunk(like: Tensor, vocabulary: int) -> int:
    return max(1, chunk_logits(like.is_cpu) // vocabulary)


def _rows_per_slice(like: Tensor, vocabulary: int) -> int:
    return max(1, _rows_per_chunk(like, vocabulary) // SLICES)


def _on(device: torch.device, chunk: Chunk) -> Chunk:
    return Chunk(*(to_device(part, device) for part in chunk))
