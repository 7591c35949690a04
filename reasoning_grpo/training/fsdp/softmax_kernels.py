"""Triton's twins of the softmax passes in logprobs.py. They compute in fp32 without storing a logit in it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # logits that a program holds at a time
WARPS = 8


def target_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return logits[rows, targets].float() / temperature - _log_normalizers(logits, temperature)[rows]


def scale_probs(logits: Tensor, scales: Tensor, temperature: float) -> None:
    """Overwrite each row with its softmax, times its scale."""
    positions, vocabulary = logits.shape
    normalizers, grid = _log_normalizers(logits, temperature), (positions, triton.cdiv(vocabulary, TILE))
    scale_probs_kernel[grid](logits, normalizers, scales, vocabulary, 1 / temperature, TILE, num_warps=WARPS)


def _log_normalizers(logits: Tensor, temperature: float) -> Tensor:
    """Return each row's log-sum-exp: (positions,)."""
    positions, vocabulary = logits.shape
    normalizers = logits.new_empty(positions, dtype=torch.float32)
    log_normalizer_kernel[(positions,)](logits, normalizers, vocabulary, 1 / temperature, TILE, num_warps=WARPS)
    return normalizers


@triton.jit
def log_normalizer_kernel(
    logits: tl.tensor, normalizers: tl.tensor, vocabulary: int, sharpness: float, tile: tl.constexpr
) -> None:
    row = tl.program_id(0)
    first = logits + row.to(tl.int64) * vocabulary  # the buffer may pass 2³¹ bytes
    largest = tl.full([], -float("inf"), tl.float32)
    mass = tl.zeros([], tl.float32)  # relative to exp(largest)
    for offset in range(0, vocabulary, tile):
        ids = offset + tl.arange(0, tile)
        values = sharpness * tl.load(first + ids, mask=ids < vocabulary, other=-float("inf")).to(tl.float32)
        raised = tl.maximum(largest, tl.max(values, axis=0))
        mass = mass * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised), axis=0)
        largest = raised
    tl.store(normalizers + row, largest + tl.log(mass))


@triton.jit
def scale_probs_kernel(
    logits: tl.tensor, normalizers: tl.tensor, scales: tl.tensor, vocabulary: int, sharpness: float, tile: tl.constexpr
) -> None:
    row, ids = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    addresses, exists = logits + row.to(tl.int64) * vocabulary + ids, ids < vocabulary
    logprobs = sharpness * tl.load(addresses, mask=exists).to(tl.float32) - tl.load(normalizers + row)
    tl.store(addresses, tl.exp(logprobs) * tl.load(scales + row), mask=exists)
