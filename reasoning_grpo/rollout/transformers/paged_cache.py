"""The Transformers engine's key-value cache, in blocks of tokens, and attention over those blocks.

Each row of the batch owns the blocks that its tokens fill, and the blocks in use always lie first in the store. So
attention reads them in place, at a cost that follows the rows' real lengths and not the longest. The bookkeeping is in
NumPy, so it never waits for the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from reasoning_grpo.distributed.devices import to_device

BLANK = -1  # the store's last block, which stays zero. A new block is a copy of it, since a masked NaN would spread.


class _Scoring(NamedTuple):
    """What the layers of one decoding pass share."""

    owners: Tensor  # each block's row: (blocks,)
    mask: Tensor  # 0 for a token, and −∞ for an empty slot: (blocks, 1, block tokens)
    places: Tensor  # in `padded`, of each block's scores for each head: (blocks × heads,)
    padded: Tensor  # (rows × heads × the longest row's blocks, block tokens)


class PagedCache:
    """Before each forward pass, `add_rows` or `advance` makes room for the tokens that its layers will `write`."""

    def __init__(self, device: torch.device, blocks: int, block_tokens: int, max_tokens: int) -> None:
        self._device, self._capacity, self._block_tokens = device, blocks, block_tokens
        self.max_tokens = max_tokens  # of any row
        self._block_starts = np.arange(0, max_tokens, block_tokens)
        self._table = np.empty((0, len(self._block_starts)), dtype=np.int64)  # each row's blocks, and then BLANK
        self.lengths = np.empty(0, dtype=np.int64)  # each row's tokens
        self.stores: list[list[Tensor]] = []  # each layer's keys and values: (blocks, key heads, block tokens, size)
        self._new_blocks: slice | None = None
        self._block_rows = self._block_columns = np.empty(0, dtype=np.int64)  # each block's place in the table
        self._scoring: _Scoring | None = None

    def add_rows(self, lengths: np.ndarray) -> None:
        """Append rows for prompts of these lengths, whose tokens lie end to end."""
        in_use, first = self._block_starts < lengths[:, None], np.count_nonzero(self._table != BLANK)
        self._new_blocks = slice(first, first + np.count_nonzero(in_use))
        table = np.full(in_use.shape, BLANK)
        table[in_use] = np.r_[self._new_blocks]
        rows, positions = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        rows += len(self.lengths)
        self._table, self.lengths = np.concatenate([self._table, table]), np.concatenate([self.lengths, lengths])
        self._expect(rows, positions)

    def advance(self, parents: np.ndarray, lengths: np.ndarray) -> None:
        """Make row i continue row parents[i], up to lengths[i] tokens. The next pass writes the last of each row."""
        self._table, self.lengths, self._new_blocks = self._table[parents], lengths, None
        rows, columns = np.nonzero(self._block_starts < self.lengths[:, None])
        sources = self._table[rows, columns]
        self._table[rows, columns] = blocks = compacted(sources)
        if (moved := blocks != sources).any():
            targets, origins = self.upload(np.array([blocks[moved], sources[moved] % (self._capacity + 1)]))
            for store in (store for layer in self.stores for store in layer):
                store.index_copy_(0, targets, store.index_select(0, origins))
        self._expect_last_tokens()

        in_store_order = blocks.argsort()
        self._blocks, self._row_starts = self.upload(blocks), self.upload(np.flatnonzero(columns == 0))
        self._block_rows, self._block_columns = rows[in_store_order], columns[in_store_order]
        self._scoring = None

    @contextmanager
    def filling(self, rows: np.ndarray, count: int) -> Iterator[None]:
        """After `advance`, run a pass over the `count` tokens that come before the last in each of these rows."""
        self._pass_rows, self._pass_lengths = rows, self.lengths[rows] - 1
        self._expect(rows.repeat(count), (self._pass_lengths[:, None] + np.arange(-count, 0)).ravel())
        yield
        self._expect_last_tokens()

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store the new tokens' keys and values, each (tokens, key heads, size)."""
        if layer == len(self.stores):
            self.stores.append([self._new_store(keys), self._new_store(values)])
        for store, states in zip(self.stores[layer], (keys, values), strict=True):
            if self._new_blocks:
                store[self._new_blocks].zero_()
            store.transpose(1, 2).index_put_(self._new_slots, states)

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Write one token per row, and attend. The tensors and the result are (rows, heads, size).

        Both products run block by block, in place. Only the scores are padded, for one softmax over each row.
        """
        self.write(layer, keys, values)
        (rows, heads, size), blocks = query.shape, len(self._block_rows)
        if self._scoring is None:  # the pass's first layer
            self._scoring = self._plan_scoring(heads)
        owners, mask, places, padded = self._scoring
        keys, values = (store[:blocks].flatten(0, 1) for store in self.stores[layer])
        queries = query.index_select(0, owners).view(keys.shape[0], -1, size)
        scores = torch.add(mask, _fp32_product(queries, keys.mT).view(blocks, heads, -1), alpha=scale)
        padded.index_copy_(0, places, scores.flatten(0, 1))
        weights = padded.view(rows * heads, -1).softmax(-1).view_as(padded).index_select(0, places)
        outputs = _fp32_product(weights.view(*queries.shape[:2], -1).to(values.dtype), values).view(blocks, -1)
        # Unlike `index_add`, this adds a row's blocks in a fixed order on a GPU too.
        return embedding_bag(self._blocks, outputs, self._row_starts, mode="sum").view_as(query).to(query.dtype)

    def padding_mask(self) -> Tensor:
        """Prepare `read_padded`, and return which of its tokens are real: (rows, longest), padded on the left."""
        positions = np.arange(-self._pass_lengths.max(), 0) + self._pass_lengths[:, None]
        self._padded_slots = self._slots(self._pass_rows[:, None], positions.clip(min=0))
        return self.upload(positions >= 0)

    def read_padded(self, layer: int) -> list[Tensor]:
        """Copy a layer's keys and values, each as (rows, key heads, longest, size)."""
        return [store.transpose(1, 2)[self._padded_slots].transpose(1, 2) for store in self.stores[layer]]

    def upload(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)

    def _expect_last_tokens(self) -> None:
        self._pass_rows, self._pass_lengths = np.arange(len(self.lengths)), self.lengths
        self._expect(self._pass_rows, self.lengths - 1)

    def _expect(self, rows: np.ndarray, positions: np.ndarray) -> None:
        self.new_positions, self._new_slots = self.upload(positions), self._slots(rows, positions)

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the block of each token, and its offset there."""
        columns, offsets = np.divmod(positions, self._block_tokens)
        return self.upload(self._table[rows, columns]), self.upload(offsets)

    def _new_store(self, like: Tensor) -> Tensor:
        store = like.new_empty(self._capacity + 1, like.shape[1], self._block_tokens, like.shape[2])
        store[BLANK].zero_()
        return store

    def _plan_scoring(self, heads: int) -> _Scoring:
        rows, columns = self._block_rows, self._block_columns
        filled, width = self.lengths[rows] - self._block_starts[columns], int(columns.max()) + 1
        mask = np.where(np.arange(self._block_tokens) < filled[:, None, None], 0, -np.inf).astype(np.float32)
        places = (rows[:, None] * heads + np.arange(heads)) * width + columns[:, None]
        padded = torch.full((len(self.lengths) * heads * width, self._block_tokens), -torch.inf, device=self._device)
        return _Scoring(self.upload(rows), self.upload(mask), self.upload(places.ravel()), padded)


def compacted(sources: np.ndarray) -> np.ndarray:
    """Give n blocks the places 0 to n − 1, and leave as many as possible where they are. A source may repeat."""
    places, holders = sources.copy(), np.full(len(sources), -1)
    may_stay = np.flatnonzero((sources != BLANK) & (sources < len(sources)))
    holders[sources[may_stay]] = may_stay
    must_move = np.ones(len(sources), dtype=bool)
    must_move[holders[holders >= 0]] = False
    places[must_move] = np.flatnonzero(holders < 0)
    return places


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Some models have attention scores in the thousands, which bfloat16 would round by several nats."""
    if left.dtype == torch.float32:
        return torch.bmm(left, right)
    if left.is_cuda:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
