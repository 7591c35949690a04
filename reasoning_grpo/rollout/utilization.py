"""Measure how much of the engines' capacity a step uses, and how much its long completions leave idle."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass
class EngineUtilization:
    engine_sequences: int
    tokens: int = 0
    slots: int = 0  # each could have generated one token
    engine_seconds: float = 0.0
    straggler_seconds: float = 0.0

    def add_wave(self, lengths: Sequence[Sequence[int]], seconds: Sequence[float]) -> None:
        """Add each engine's segment lengths, and its time."""
        width = min(self.engine_sequences, max(map(len, lengths)))
        self.tokens += sum(map(sum, lengths))
        self.slots += len(lengths) * width * max(decoding_passes(of_engine, width) for of_engine in lengths)
        self.engine_seconds += fmean(seconds)
        self.straggler_seconds += max(seconds) - fmean(seconds)

    def metrics(self) -> dict[str, float]:
        return {
            "generated_tokens": self.tokens,
            "slot_use": self.tokens / max(self.slots, 1),
            "engine_seconds": self.engine_seconds,
            "straggler_seconds": max(0.0, self.straggler_seconds),
        }


def decoding_passes(lengths: Sequence[int], slots: int) -> int:
    """Count the passes of an engine with continuous batching, in which each request takes the first free slot."""
    free_after = [0] * slots
    for length in lengths:
        heapq.heapreplace(free_after, free_after[0] + length)
    return max(free_after, default=0)
