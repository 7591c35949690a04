"""Attention over a pack, at a cost that follows what each token really sees (see packing.py)."""

from collections.abc import Callable
from functools import cache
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
    """For any device: each block of queries meets only the keys that one of them sees."""

    def __init__(self, ends: Tensor, device: torch.device) -> None:
        blocks = torch.arange(len(ends)).split(BLOCK)
        keys = [(ends[: block[-1] + 1] > block[0]).nonzero()[:, 0] for block in blocks]
        self._keys = to_device(torch.cat(keys), device)
        self._counts = [len(seen) for seen in keys]
        self.masks = [
            to_device(sees(block[:, None], seen, ends), device) for block, seen in zip(blocks, keys, strict=True)
        ]

    @torch.compiler.disable  # its shapes differ in every pack
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = (tensor.index_select(2, self._keys).split(self._counts, 2) for tensor in (key, value))
        blocks = zip(query.split(BLOCK, 2), keys, values, self.masks, strict=True)
        return torch.cat([scaled_dot_product_attention(*block, scale=scale, enable_gqa=True) for block in blocks], 2)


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
