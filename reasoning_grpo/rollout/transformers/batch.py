"""Continuous batching for the Transformers engine: which requests run, and in which row of the batch."""

from collections.abc import Sequence

import numpy as np

from reasoning_grpo.records import Completion, Request


class Batch:
    """The requests of one `generate`. Each reserves the cache for its greatest length, so none is ever preempted."""

    def __init__(self, requests: Sequence[Request], block_tokens: int, max_blocks: int, max_requests: int) -> None:
        self._requests, self._max_requests = requests, max_requests
        self._limits = np.array([request.max_new_tokens for request in requests])
        self._temperatures = np.array([request.temperature for request in requests], dtype=np.float32)
        self._seeds = np.array([request.seed for request in requests], dtype=np.int64)
        self._prompt_lengths = np.array([len(request.prompt_ids) for request in requests])
        self._starts = self._limits.cumsum() - self._limits  # of each request's tokens, in the flat arrays
        self._token_ids = np.empty(self._limits.sum(), dtype=np.int64)
        self._lengths = np.zeros(len(requests), dtype=np.int64)
        self._sampled: list[np.ndarray] = []  # for each pass, the places of its tokens in the flat arrays

        sizes = self._limits + self._prompt_lengths
        self._blocks = -(-sizes // block_tokens)
        self.max_tokens = int(sizes.max())
        self.capacity = int(max(self._blocks.max(), min(max_blocks, np.sort(self._blocks)[-max_requests:].sum())))

        # Longest prompts first, so that those of one length share a prefill, and equal ones a row.
        prompts = [(-len(request.prompt_ids), request.prompt_ids) for request in requests]
        self._waiting = np.array(sorted(range(len(requests)), key=prompts.__getitem__))
        self._running = np.empty(0, dtype=np.int64)
        self.rows = np.empty(0, dtype=np.int64)  # of each running request

    @property
    def is_done(self) -> bool:
        return not (len(self._waiting) or len(self._running))

    def admit(self, first_row: int) -> list[list[int]]:
        """Start the waiting requests that fit, and return their distinct prompts, which get the next rows."""
        if not len(self._waiting):
            return []
        free_blocks = self.capacity - self._blocks[self._running].sum()
        next_in_line = self._waiting[: self._max_requests - len(self._running)]
        count = int(self._blocks[next_in_line].cumsum().searchsorted(free_blocks, side="right"))
        if count < min(len(self._waiting), len(self._running) / 8):  # a prefill for so few would stall the others
            return []
        admitted, self._waiting = np.split(self._waiting, [count])
        row_of: dict[tuple[int, ...], int] = {}
        prompts = (tuple(self._requests[number].prompt_ids) for number in admitted)
        rows = [row_of.setdefault(prompt, first_row + len(row_of)) for prompt in prompts]
        self._running, self.rows = np.append(self._running, admitted), np.append(self.rows, np.array(rows, np.int64))
        return list(map(list, row_of))

    def draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each running request's seed, the position of its last token, and its temperature."""
        positions = (self._prompt_lengths + self._lengths - 1)[self._running]
        return self._seeds[self._running], positions, self._temperatures[self._running]

    def append(self, tokens: np.ndarray, stop_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Give each running request its token. Return the next pass's rows: the parent of each, and its token."""
        self._sampled.append(places := self._next_places())
        self._token_ids[places] = tokens
        self._lengths[self._running] += 1
        goes_on = (self._lengths[self._running] < self._limits[self._running]) & (tokens[:, None] != stop_ids).all(1)
        self._running = self._running[goes_on]
        branches, self.rows = np.unique((self.rows << 32 | tokens)[goes_on], return_inverse=True)
        return np.divmod(branches, 2**32)

    def completions(self, logprobs_by_pass: np.ndarray, stop_ids: list[int]) -> list[Completion]:
        logprobs = np.empty(len(self._token_ids), dtype=np.float32)
        logprobs[np.concatenate(self._sampled)] = logprobs_by_pass
        completions = []
        for start, stop in zip(self._starts, self._starts + self._lengths, strict=True):
            token_ids = self._token_ids[start:stop].tolist()
            completions.append(Completion(token_ids, logprobs[start:stop].tolist(), token_ids[-1] in stop_ids))
        return completions

    def _next_places(self) -> np.ndarray:
        return self._starts[self._running] + self._lengths[self._running]
