"""Attention over a pack, at a cost that follows what each token really sees (see packing.py)."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.training.fsdp.packing import BLOCK

IMPLEMENTATION = "reasoning_grpo_packed"
# (query, key, value, scale) -> output; each tensor is (1, heads, tokens, head size).
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def packed_attention(ends: Tensor, device: torch.device) -> Attend:
    # FlexAttention has no backward pass on a CPU.
    return BlockSparseAttention(ends, device) if device.type == "cuda" else GatheredAttention(ends, device)


def sees(query: Tensor, key: Tensor, ends: Tensor) -> Tensor:
    return (key <= query) & (query < ends[key])


class GatheredAttention:
    """For any device: each span of queries meets only the keys that one of them sees."""

    def __init__(self, ends: Tensor, device: torch.device) -> None:
        spans = list(_spans(ends))
        seen = [(ends[: span[-1] + 1] > span[0]).nonzero()[:, 0] for span, _ in spans]
        self._seen = to_device(torch.cat(seen), device)
        self.queries, self.keys = [len(span) for span, _ in spans], list(map(len, seen))  # counts, for each span
        self.masks = [
            None if is_chain else to_device(sees(span[:, None], keys, ends), device)
            for (span, is_chain), keys in zip(spans, seen, strict=True)
        ]

    @torch.compiler.disable  # its shapes differ in every pack
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # With tokens first, as they lie in memory, each copy takes whole rows.
        queries = query.transpose(1, 2).split(self.queries, 1)
        keys, values = (part.transpose(1, 2).index_select(1, self._seen).split(self.keys, 1) for part in (key, value))
        spans = zip(queries, keys, values, self.masks, strict=True)
        return torch.cat([_attend_span(*span, scale) for span in spans], 1).transpose(1, 2)


def _spans(ends: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """Divide the tokens into long chains, in which each token continues the one before, and blocks of the rest."""
    tokens, done = torch.arange(len(ends)), 0
    stops = (tokens[ends == tokens + 1] + 1).tolist()
    for start, stop in pairwise([0, *stops]):
        if stop - start >= max(BLOCK, int((ends[:start] > start).sum())):
            yield from ((block, False) for block in tokens[done:start].split(BLOCK) if len(block))
            yield tokens[start:stop], True
            done = stop
    yield from ((block, False) for block in tokens[done:].split(BLOCK) if len(block))


def _attend_span(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Tensors are (1, tokens, heads, size). A chain takes the faster causal kernel, which needs a query per key."""
    dummies = key.shape[1] - query.shape[1] if mask is None else 0
    if dummies:
        query = pad(query, (0, 0, 0, 0, dummies, 0))
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)[:, dummies:]


class BlockSparseAttention:
    """FlexAttention, which skips the blocks that no query sees and masks only the partly seen."""

    def __init__(self, ends: Tensor, device: torch.device) -> None:
        # Found from each block's extremes: `create_block_mask` would test every pair of tokens.
        padded = pad(ends, (0, -len(ends) % BLOCK))
        first_end, last_end = padded.view(-1, BLOCK).aminmax(dim=1)
        key_start = torch.arange(0, len(padded), BLOCK)
        query_start = key_start[:, None]
        whole = (key_start < query_start) & (query_start + BLOCK <= first_end)
        partial = (key_start <= query_start) & (query_start < last_end) & ~whole

        def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
            counts, numbers = blocks.sum(1), blocks.int().argsort(dim=1, descending=True, stable=True)
            return to_device(counts.int()[None, None], device), to_device(numbers.int()[None, None], device)

        device_ends = to_device(padded, device)
        self.mask = BlockMask.from_kv_blocks(
            *listed(partial),
            *listed(whole),
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda batch, head, query, key: sees(query, key, device_ends),
            seq_lengths=(len(ends), len(ends)),
        )
        self._kernel = _compiled_flex_attention(dynamic=device.type != "cpu")

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Short packs would otherwise get the decoding kernel, and a recompilation with it.
        options = {"FORCE_USE_FLEX_ATTENTION": True}
        return self._kernel(
            query, key, value, block_mask=self.mask, scale=scale, enable_gqa=True, kernel_options=options
        )


@cache
def _compiled_flex_attention(dynamic: bool) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=dynamic)


def _attention_layer(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    return attend(query, key, value, scaling).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention_layer)
