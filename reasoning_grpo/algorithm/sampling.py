"""The sampling rule: a token is a pure function of its request's seed, its position and the logits.

    h     = MurmurHash3_x86_32 of four 32-bit words: the seed's low half, its high half, the position, the token id
    u     = (h + 0.5) / 2³²
    token = argmax over the ids of  logit / temperature − log(−log(1 − u))

This is the Gumbel-max trick, so the token follows softmax(logits / temperature). The position counts from 0, includes
the prompt, and is that of the token whose logits are used. vLLM's GPU sampler has the same rule. Since it keeps no
state, a reviewer can recompute any token on any device (Karvonen et al. 2025, arXiv:2511.20621).
"""

from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

# 32-bit words as int32, whose products wrap around as unsigned ones do. torch has little arithmetic for uint32.
Words = TypeVar("Words", Tensor, np.ndarray)
CPU_CHUNK_LOGITS = 2**17  # each of the hash's passes then stays in a CPU's cache


def sample_tokens(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float | Tensor) -> Tensor:
    """Draw one token per row: (rows, vocabulary) → (rows,).

    `seeds` and `positions` are (rows,), and int64. They are read on the host, so keep them there to avoid a wait for
    the device. `temperature` is a number or (rows,), and 0 is greedy.
    """
    temperatures = torch.as_tensor(temperature, dtype=torch.float32).expand(len(logits))
    temperatures = temperatures.to(logits.device, non_blocking=True)[:, None]
    states = request_states(seeds, positions).to(logits.device, non_blocking=True)
    rows = max(1, CPU_CHUNK_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    if len(logits) <= rows:
        return noised_logits(logits, states, temperatures).argmax(-1)
    chunks = zip(logits.split(rows), states.split(rows), temperatures.split(rows), strict=True)
    return torch.cat([noised_logits(*chunk).argmax(-1) for chunk in chunks])


def request_states(seeds: Tensor, positions: Tensor) -> Tensor:
    """Hash the first three words: (rows,) twice → (rows,), on the host."""
    whole = seeds.numpy(force=True)
    state = np.zeros(len(whole), dtype=np.int32)
    for word in _scrambled(np.array([whole, whole >> 32, positions.numpy(force=True)]).astype(np.int32)):
        state = _absorbed(state, word)
    return torch.from_numpy(state)


def noised_logits(logits: Tensor, states: Tensor, temperature: float | Tensor) -> Tensor:
    """Return logits + temperature × noise, in fp32. Its argmax is the rule's, and at a temperature of 0 the greedy one.

    `logits` is (rows, vocabulary), `states` (rows,), and `temperature` a number or (rows, 1).
    """
    hashes = _finished(_absorbed(states[:, None], _scrambled_ids(logits.shape[1], logits.device)))
    # A u near 0 wins, and fp32 is precise there. One near 1 must not round to 1, or its noise would be infinite.
    uniforms = hashes.view(torch.uint32).float().add_(0.5).mul_(-(2.0**-32)).clamp_(min=2**-24 - 1)
    return uniforms.log1p_().neg_().log_().mul_(-temperature).add_(logits)


@cache
def _scrambled_ids(vocabulary: int, device: torch.device) -> Tensor:
    return _scrambled(torch.arange(vocabulary, dtype=torch.int32, device=device))


def _scrambled(word: Words) -> Words:
    return _rotated(word * _int32(0xCC9E2D51), 15) * _int32(0x1B873593)


def _absorbed(state: Words, scrambled: Words) -> Words:
    state = _rotated(state ^ scrambled, 13)
    state *= 5
    state += _int32(0xE6546B64)
    return state


def _finished(state: Tensor) -> Tensor:
    state ^= 16  # the input's length in bytes
    state ^= _shifted_right(state, 16)
    state *= _int32(0x85EBCA6B)
    state ^= _shifted_right(state, 13)
    state *= _int32(0xC2B2AE35)
    state ^= _shifted_right(state, 16)
    return state


def _rotated(word: Words, bits: int) -> Words:
    rotated = word << bits
    rotated |= _shifted_right(word, 32 - bits)
    return rotated


def _shifted_right(word: Words, bits: int) -> Words:
    shifted = word >> bits
    shifted &= 2 ** (32 - bits) - 1  # int32 shifts its sign in
    return shifted


def _int32(constant: int) -> int:
    return (constant + 2**31) % 2**32 - 2**31
