"""The Transformers engine's key-value cache. Transformers' own copies itself whole for every token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer


class _Layer(DynamicLayer):
    def __init__(self, like: DynamicLayer, rows: int, used: int, length: int) -> None:
        super().__init__()
        self.used = used
        self.stores = [
            tensor.new_empty(rows, tensor.shape[1], length, tensor.shape[3]) for tensor in (like.keys, like.values)
        ]
        if like.keys.is_cpu:  # stored as the product with the queries reads them
            self.stores[0] = self.stores[0].view(*self.stores[0].shape[:2], -1, length).mT

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        start, self.used = self.used, self.used + keys.shape[2]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[: len(new), :, start : self.used] = new
        return tuple(store[: len(keys), :, : self.used] for store in self.stores)

    def get_seq_length(self) -> int:
        return self.used


class RowCache(Cache):
    """Room for `rows` sequences of `length` tokens, whose prompts all end at column `prompt_width`."""

    def __init__(self, rows: int, prompt_width: int, length: int) -> None:
        super().__init__(layers=[])
        self._sizes = rows, prompt_width, length

    def add_prompts(self, first_row: int, prompts: Cache) -> None:
        if not self.layers:
            self.layers.extend(_Layer(layer, *self._sizes) for layer in prompts.layers)
        for layer, source in zip(self.layers, prompts.layers, strict=True):
            for store, new in zip(layer.stores, (source.keys, source.values), strict=True):
                rows = store[first_row : first_row + len(new), :, : layer.used]
                rows[:, :, : -new.shape[2]] = 0  # masked, but a NaN would still spread
                rows[:, :, -new.shape[2] :] = new

    def inherit(self, parents: Sequence[int]) -> None:
        """Make row i continue what was in row parents[i]."""
        if moved := [row for row, parent in enumerate(parents) if row != parent]:
            sources = [parents[row] for row in moved]
            for layer in self.layers:
                for store in layer.stores:
                    store[moved, :, : layer.used] = store[sources, :, : layer.used]


def assign_rows(branches: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (parent row, token) pairs so that as many as possible stay in their parent's row."""
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying.get(row) or next(moving) for row in range(len(branches))]
