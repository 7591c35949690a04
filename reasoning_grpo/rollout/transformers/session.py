"""The forward passes of the Transformers engine."""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from reasoning_grpo.algorithm.sampling import sample_tokens
from reasoning_grpo.records import Completion
from reasoning_grpo.rollout.transformers.batch import Batch
from reasoning_grpo.rollout.transformers.decoders import PlainDecoder
from reasoning_grpo.rollout.transformers.paged_cache import PagedCache


class TransformersSession:
    """Implements `Session`."""

    def __init__(
        self, decoder: PlainDecoder, batch: Batch, cache: PagedCache, prefill_tokens: int, stop_ids: list[int]
    ) -> None:
        self._decoder, self._batch, self._cache = decoder, batch, cache
        self._prefill_tokens, self._stop_ids = prefill_tokens, stop_ids
        self.submit, self.release = batch.submit, batch.release

    @torch.inference_mode()
    def step(self) -> dict[int, Completion] | None:
        """Sample one token for each running request."""
        batch, cache = self._batch, self._cache
        if not batch.has_work():
            return None
        rows = batch.next_rows()
        cache.advance(rows.parents, rows.lengths)
        if rows.replies:
            self._prefill_replies(rows.replies)
        logits = [self._decoder.decode(cache.upload(rows.inputs), cache)] if len(rows.inputs) else []
        for prompts in _passes(batch.admit(first_row=len(rows.inputs)), self._prefill_tokens):
            logits.append(self._decoder.prefill(prompts, cache))
        tokens, logprobs = _sample(torch.cat(logits) if len(logits) > 1 else logits[0], batch, cache.upload)
        both = torch.stack([tokens.int(), logprobs.view(torch.int32)]).cpu().numpy()  # so that one read serves
        return batch.append(both[0], both[1].view(np.float32), self._stop_ids)

    def _prefill_replies(self, replies: dict[int, list[int]]) -> None:
        """Run those of one length together."""
        by_length = sorted(replies, key=lambda row: len(replies[row]))
        for length, alike in groupby(by_length, lambda row: len(replies[row])):
            rows, at_a_time = list(alike), max(1, self._prefill_tokens // length)
            for start in range(0, len(rows), at_a_time):
                part = rows[start : start + at_a_time]
                with self._cache.filling(np.array(part), length):
                    self._decoder.fill(self._cache.upload(np.array([replies[row] for row in part])), self._cache)


def _passes(prompts: list[list[int]], tokens: int) -> Iterator[list[list[int]]]:
    """Divide prompts, which come longest first, into prefills of at most so many tokens or of one prompt."""
    while prompts:
        count = max(1, tokens // len(prompts[0]))
        yield prompts[:count]
        prompts = prompts[count:]


def _sample(logits: Tensor, batch: Batch, upload: Callable[[np.ndarray], Tensor]) -> tuple[Tensor, Tensor]:
    """Return each running request's next token and its log-prob: (rows, vocabulary) → (requests,) twice."""
    row_numbers, seeds, positions, temperatures = batch.draws()
    rows = upload(row_numbers)
    if not temperatures.any():
        return logits.argmax(-1)[rows], logits.new_zeros(len(rows), dtype=torch.float32)
    logits = logits.index_select(0, rows).float()
    tokens = sample_tokens(logits, *map(torch.from_numpy, (seeds, positions, temperatures)))
    # In place, since on a CPU a new tensor of this size costs more than a pass over it.
    if (temperatures != 1).any():
        logits /= upload(np.where(temperatures, temperatures, 1)[:, None])
    return tokens, torch.log_softmax(logits, -1, out=logits).gather(1, tokens[:, None])[:, 0]
