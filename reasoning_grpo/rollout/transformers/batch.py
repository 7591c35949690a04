"""Continuous batching for the Transformers engine: which requests run, and in which row of the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reasoning_grpo.records import Completion, Request

# Requests share a row for as long as they take the same branch: mostly the token they sampled, or one of these.
PAUSED, RESUMED = 2**30, 2**31


class Rows(NamedTuple):
    """The rows of the next pass."""

    parents: np.ndarray  # the row that each continues
    lengths: np.ndarray
    inputs: np.ndarray  # the last token of each
    replies: dict[int, list[int]]  # for a row that resumes, its new tokens before the last


class Batch:
    """The requests of one session, each in the seat of its number.

    A seat reserves the cache for its greatest length, so no request is ever preempted. When its request ends, it is
    paused: it keeps its row, which repeats its last token, until it gets its next request or is released.
    """

    def __init__(self, max_lengths: Sequence[int], block_tokens: int, max_blocks: int, max_requests: int) -> None:
        sizes, self._max_requests = np.array(max_lengths), max_requests
        self._blocks = -(-sizes // block_tokens)
        self.max_tokens = int(sizes.max())
        self.capacity = int(max(self._blocks.max(), min(max_blocks, np.sort(self._blocks)[-max_requests:].sum())))

        self._starts = sizes.cumsum() - sizes  # of each seat's tokens, in the flat arrays
        self._token_ids = np.empty(sizes.sum(), dtype=np.int64)
        self._logprobs = np.empty(sizes.sum(), dtype=np.float32)
        self._prompt_lengths, self._lengths, self._limits, self._seeds = np.zeros((4, len(sizes)), dtype=np.int64)
        self._temperatures = np.zeros(len(sizes), dtype=np.float32)
        self._is_running, self._is_released = np.zeros((2, len(sizes)), dtype=bool)

        self._submitted: dict[int, list[int]] = {}  # the prompts that no pass has seen yet, by seat
        self._resumed: dict[int, tuple[int, ...]] = {}  # the tokens that a paused seat's row lacks
        self._waiting = self._seated = np.empty(0, dtype=np.int64)
        self._rows = np.empty(0, dtype=np.int64)  # of each seat in `_seated`

    def submit(self, seat: int, request: Request) -> None:
        start, length, earlier = self._starts[seat], len(request.prompt_ids), self._lengths[seat]
        if earlier:
            self._resumed[seat] = tuple(request.prompt_ids[earlier - 1 :])
            self._is_running[seat] = True
        else:
            self._submitted[seat] = request.prompt_ids
        self._token_ids[start + length - 1] = request.prompt_ids[-1]
        self._prompt_lengths[seat] = self._lengths[seat] = length
        self._limits[seat] = length + request.max_new_tokens
        self._seeds[seat], self._temperatures[seat] = request.seed, request.temperature

    def release(self, seat: int) -> None:
        self._is_released[seat] = True

    def has_work(self) -> bool:
        """Free the released seats, and test whether any request runs or can start."""
        is_kept = ~self._is_released[self._seated]
        self._seated, self._rows = self._seated[is_kept], self._rows[is_kept]
        if len(self._waiting) < len(prompts := self._submitted):
            # Longest prompts first, so that those of one length share a prefill, and equal ones a row.
            self._waiting = np.array(sorted(prompts, key=lambda seat: (-len(prompts[seat]), prompts[seat])))
        return bool(self._is_running.any() or self._admissible())

    def next_rows(self) -> Rows:
        seated = self._seated
        lengths = self._lengths[seated]
        inputs = self._token_ids[self._starts[seated] + lengths - 1]
        branches = np.where(self._is_running[seated], inputs, inputs + PAUSED)
        resumed = np.flatnonzero(np.isin(seated, list(self._resumed))).tolist() if self._resumed else []
        distinct: dict[tuple[int, ...], int] = {}
        for place in resumed:
            branches[place] = RESUMED + distinct.setdefault(self._resumed[seated[place]], len(distinct))
        keys, first, self._rows = np.unique(self._rows << 32 | branches, return_index=True, return_inverse=True)
        replies = {int(self._rows[place]): list(self._resumed.pop(seated[place])[:-1]) for place in resumed}
        return Rows(keys >> 32, lengths[first], inputs[first], {row: ids for row, ids in replies.items() if ids})

    def admit(self, first_row: int) -> list[list[int]]:
        """Start the waiting requests that fit, and return their distinct prompts, which get the next rows."""
        if not (count := self._admissible()):
            return []
        admitted, self._waiting = np.split(self._waiting, [count])
        row_of: dict[tuple[int, ...], int] = {}
        prompts = (tuple(self._submitted.pop(seat)) for seat in admitted.tolist())
        rows = [row_of.setdefault(prompt, first_row + len(row_of)) for prompt in prompts]
        self._seated, self._rows = np.append(self._seated, admitted), np.append(self._rows, rows)
        self._is_running[admitted] = True
        return list(map(list, row_of))

    def draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each running request's row, its seed, the position of its last token, and its temperature."""
        is_running = self._is_running[self._seated]
        running = self._seated[is_running]
        return self._rows[is_running], self._seeds[running], self._lengths[running] - 1, self._temperatures[running]

    def append(self, tokens: np.ndarray, logprobs: np.ndarray, stop_ids: list[int]) -> dict[int, Completion]:
        """Give each running request its token. Pause those that end, and return their completions."""
        running = self._seated[self._is_running[self._seated]]
        places = self._starts[running] + self._lengths[running]
        self._token_ids[places], self._logprobs[places] = tokens, logprobs
        self._lengths[running] += 1
        ended = running[(self._lengths[running] == self._limits[running]) | (tokens[:, None] == stop_ids).any(1)]
        self._is_running[ended] = False
        return {seat: self._completion(seat, stop_ids) for seat in map(int, ended)}

    def _admissible(self) -> int:
        if not len(self._waiting):
            return 0
        free_blocks = self.capacity - self._blocks[self._seated].sum()
        next_in_line = self._waiting[: self._max_requests - len(self._seated)]
        count = int(self._blocks[next_in_line].cumsum().searchsorted(free_blocks, side="right"))
        is_too_few = count < min(len(self._waiting), len(self._seated) / 8)  # their prefill would stall the others
        return 0 if is_too_few else count

    def _completion(self, seat: int, stop_ids: list[int]) -> Completion:
        places = slice(self._starts[seat] + self._prompt_lengths[seat], self._starts[seat] + self._lengths[seat])
        token_ids = self._token_ids[places].tolist()
        return Completion(token_ids, self._logprobs[places].tolist(), token_ids[-1] in stop_ids)
