"""What the long answers cost the engines in a step. docs/speed.md defines each figure."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from reasoning_grpo.rollout.sampler import Reply


@dataclass
class Tail:
    engine_sequences: int
    tokens: int = 0
    slots: int = 0  # each could have made one token
    engine_seconds: float = 0.0
    straggler_seconds: float = 0.0

    def add(self, replies: Sequence[Reply]) -> None:
        """One from each engine, for the same round."""
        width = min(self.engine_sequences, max(len(reply.lengths) for reply in replies))
        self.tokens += sum(sum(reply.lengths) for reply in replies)
        self.slots += len(replies) * width * max(decoding_passes(reply.lengths, width) for reply in replies)
        seconds = [reply.engine_seconds for reply in replies]
        self.engine_seconds += fmean(seconds)
        self.straggler_seconds += fmean(max(seconds) - own for own in seconds)

    def figures(self) -> dict[str, float]:
        return {
            "generated_tokens": self.tokens,
            "slot_use": self.tokens / max(self.slots, 1),
            "engine_seconds": self.engine_seconds,
            "straggler_seconds": self.straggler_seconds,
        }


def decoding_passes(lengths: Sequence[int], slots: int) -> int:
    """For an engine that gives each answer, in turn, the first slot that is free."""
    free_after = [0] * slots
    for length in lengths:
        heapq.heapreplace(free_after, free_after[0] + length)
    return max(free_after, default=0)
