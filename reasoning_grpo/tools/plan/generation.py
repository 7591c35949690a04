"""The time that the engines take for a round of the real schedule."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reasoning_grpo.tools.bench.lengths import prompt_length
from reasoning_grpo.tools.plan.plan import Plan
from reasoning_grpo.tools.plan.rates import Rates

Lengths = list[list[int]]  # of a step's answers, by problem


class Segment(NamedTuple):
    context: int  # the prompt and the answer so far
    tokens: int


def round_seconds(plan: Plan, rates: Rates, steps: Sequence[Lengths]) -> list[float]:
    """One round for each of these steps, which are taken to come again and again. It ends with its slowest engine."""
    schedule, prompt, engine = plan.config.rollout.schedule, prompt_length(plan.config), _Engine(plan, rates)
    seconds = []
    for version in range(schedule.segments, schedule.segments + len(steps)):
        (segments,) = schedule.rounds(version)
        work = [
            Segment(prompt + done, min(schedule.segment_tokens, length - done))
            for step, done in ((step, segment * schedule.segment_tokens) for step, segment in segments.items())
            for group in steps[step % len(steps)]
            for length in group
            if length > done
        ]
        seconds.append(max(map(engine.seconds, plan.layout.deal(work))))
    return seconds


class _Engine:
    """As vLLM: it takes segments in turn while they fit, and gives each a token in every pass.

    When the cache is full, the newest goes back to wait, and must later be read again.
    """

    def __init__(self, plan: Plan, rates: Rates) -> None:
        shape, ranks, system = plan.shape, plan.layout.engine.ranks, plan.config.system
        held, token_bytes = plan.peaks["generating"], plan.dtype.itemsize * shape.cache_per_token(ranks)
        self._shape, self._slots = shape, system.engine_sequences
        self._cache_tokens = round(held["engine's cache"] / token_bytes)
        self._flop_rate = rates.tflops * 1e12 * ranks
        self._weights_seconds = held["engine's weights"] / rates.memory_gb / 1e9
        self._cached_token_seconds = token_bytes / rates.memory_gb / 1e9
        reduced = (
            4 * (ranks - 1) / ranks * shape.config.num_hidden_layers * shape.config.hidden_size * plan.dtype.itemsize
        )
        self._reduction_seconds = reduced / rates.ring(system, ranks)
        self._token_seconds = shape.training_flops(1, []) / 3 / self._flop_rate

    def seconds(self, segments: Sequence[Segment]) -> float:
        waiting, seconds = deque(segments), 0.0
        running = np.empty((0, 2), np.int64)  # the segments as they stand, oldest first
        while waiting or len(running):
            while waiting and self._has_room(running, waiting[0]):
                seconds += self._reading(waiting[0].context)
                running = np.vstack([running, waiting.popleft()])
            count, cached = len(running), int(running[:, 0].sum())
            passes = min(int(running[:, 1].min()), (self._cache_tokens - cached) // count)
            seconds += passes * self._one_pass(count, cached + count * passes / 2)
            running += passes, -passes
            running = running[running[:, 1] > 0]
            while running[:, 0].sum() + len(running) > self._cache_tokens:
                waiting.appendleft(Segment(*running[-1].tolist()))
                running = running[:-1]
        return seconds

    def _has_room(self, running: np.ndarray, segment: Segment) -> bool:
        after_a_pass = running[:, 0].sum() + len(running) + segment.context + 1
        return len(running) < self._slots and after_a_pass <= self._cache_tokens

    def _reading(self, context: int) -> float:
        """New weights leave nothing in the cache, so a segment begins by reading all that came before it."""
        return self._shape.training_flops(context, []) / 3 / self._flop_rate + context * self._reduction_seconds

    def _one_pass(self, sequences: int, cached_tokens: float) -> float:
        """The products wait for the weights or for the arithmetic. Attention then reads the cache."""
        products = max(self._weights_seconds, sequences * self._token_seconds)
        return products + cached_tokens * self._cached_token_seconds + sequences * self._reduction_seconds
