"""Estimate the step time of `bench`'s workload, with no sample skipped, from its sizes and assumed hardware rates."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.launch.sizing import cache_token_bytes
from reasoning_grpo.models.weights import checkpoint_tensors, holds_experts
from reasoning_grpo.tools.bench.lengths import completion_length, prompt_length
from reasoning_grpo.tools.plan.fit import Plan

MAX_STEPS = 8
MAX_COMPLETIONS = 2**15  # that are simulated; a larger step is priced as several steps of this size
# A sync's time in Python, as measured with vLLM's CPU build. Experts are loaded stacked, which costs less.
DENSE_TENSOR_SECONDS, EXPERT_MATRIX_SECONDS = 400e-6, 100e-6
Lengths = list[list[int]]  # one step's completion lengths, by problem


@dataclass(frozen=True)
class Rates:
    """Assumed rates per device. Bandwidths are in GB/s, in each direction for the links."""

    network_gb: float
    tflops: float
    memory_gb: float
    nvlink_gb: float

    def direct(self, system: SystemConfig, ranks: int) -> float:
        """Return the bytes per second of an all-to-all among this many neighbouring ranks."""
        return 1e9 * (self.nvlink_gb if _within_a_node(system, ranks) else self.network_gb)

    def ring(self, system: SystemConfig, ranks: int, stride: int = 1) -> float:
        """Return the bytes per second of a ring collective. A node's ranks in the ring pool their network links."""
        if _within_a_node(system, ranks * stride):
            return 1e9 * self.nvlink_gb
        members = max(1, system.ranks_per_node // stride)
        return 1e9 * min(self.nvlink_gb, members * self.network_gb)


def _within_a_node(system: SystemConfig, neighbours: int) -> bool:
    return system.nodes == 1 or system.ranks_per_node % neighbours == 0


def synthetic_lengths(config: Config) -> list[Lengths]:
    """Return the completion lengths of several steps, since the longest completion varies widely between steps."""
    candidates = config.selection.candidates
    problems = min(config.prompts_per_step, MAX_COMPLETIONS // candidates)
    seed, steps = config.seed or 0, min(MAX_STEPS, MAX_COMPLETIONS // (problems * candidates))
    return [
        [
            [
                completion_length(config, f"{step}/{problem}", derive_seed(seed, step, problem, candidate))
                for candidate in range(candidates)
            ]
            for problem in range(problems)
        ]
        for step in range(1, steps + 1)
    ]


def step_seconds(plan: Plan, rates: Rates, sync_bytes: float, steps: list[Lengths]) -> dict[str, float]:
    """Estimate the mean seconds per step of each phase, and of the whole step."""
    scale = plan.config.prompts_per_step / len(steps[0])
    generation = [scale * seconds for seconds in _generation_seconds(plan, rates, steps)]
    training = [scale * _training(plan, rates, lengths) for lengths in steps]
    overlaps = plan.config.rollout.schedule.overlaps_training and plan.layout.rollout_ranks
    work = [max(both) if overlaps else sum(both) for both in zip(generation, training, strict=True)]
    sync = sync_bytes / _sync_rate(plan, rates) + _sync_host_seconds(plan)
    return {
        "generation": fmean(generation),
        "training": fmean(training),
        "weight_sync": sync,
        "step": fmean(work) + sync,
    }


def _sync_host_seconds(plan: Plan) -> float:
    """Estimate a rollout rank's time in Python, which goes by the number of tensors and not by their size."""
    model, engine = plan.shape.model, plan.layout.engine
    dense = len(checkpoint_tensors(model, lambda experts: range(0)))
    expert_matrices = len(checkpoint_tensors(model, partial(engine.own_experts, 0))) - dense
    return dense * DENSE_TENSOR_SECONDS + expert_matrices * EXPERT_MATRIX_SECONDS


def _sync_rate(plan: Plan, rates: Rates) -> float:
    """Return the weight sync's bytes per second: an all-gather for a colocated dense model, else point-to-point."""
    system, layout = plan.config.system, plan.layout
    if layout.rollout_ranks or plan.shape.experts:
        return rates.direct(system, layout.ranks)
    return rates.ring(system, layout.shards)


def _training(plan: Plan, rates: Rates, lengths: Lengths) -> float:
    """Estimate one step's training time, assuming that compute and communication do not overlap."""
    config, shape, trainers = plan.config, plan.shape, len(plan.layout.trainers)
    prompt, budget = prompt_length(config), config.system.micro_batch(not plan.accelerator)
    groups = [completions[: config.selection.group_size] for completions in lengths]
    tokens = sum(prompt + sum(completions) for completions in groups) / trainers
    # A completion that is longer than a micro-batch gets a micro-batch to itself.
    filled = sum(prompt + sum(min(length, budget) for length in completions) for completions in groups) / trainers
    forwards = 1 + config.system.activation_checkpointing + bool(config.loss.kl_weight)
    flops = sum(shape.training_flops(prompt, completions) for completions in groups) / trainers * (forwards + 2) / 3
    optimizer = config.optimizer
    communication = optimizer.mini_batches * _communication(
        plan,
        rates,
        tokens * (forwards + 1) / optimizer.mini_batches,
        math.ceil(filled / budget / optimizer.mini_batches),
    )
    scoring = flops / (forwards + 2) * (1 - 1 / optimizer.mini_batches)  # the later mini-batches, before any update
    return optimizer.updates_per_step * (flops / rates.tflops / 1e12 + communication) + scoring / rates.tflops / 1e12


def _communication(plan: Plan, rates: Rates, routed_tokens: float, micro_batches: int) -> float:
    system, shape, layout, width = plan.config.system, plan.shape, plan.layout, plan.dtype.itemsize
    gathers = 2 + bool(plan.config.loss.kl_weight)
    bytes_per_value = width + 4 if layout.keeps_gathered else micro_batches * (gathers * width + 4)
    experts = sum(shape.count(name) for name in shape.parameters if holds_experts(name))
    row_parts = layout.shards // layout.expert_ranks
    remote_dense = (shape.count() - experts) * (1 - 1 / layout.shards)
    remote_rows = experts / layout.expert_ranks * (1 - 1 / row_parts)
    between_replicas = 2 * 4 * shape.count() / layout.shards * (1 - 1 / layout.replicas)

    seconds = remote_dense * bytes_per_value / rates.ring(system, layout.shards)
    seconds += remote_rows * bytes_per_value / rates.ring(system, row_parts, stride=layout.expert_ranks)
    seconds += between_replicas / rates.ring(system, layout.replicas, stride=layout.shards)
    if layout.expert_ranks > 1:
        routed = routed_tokens * shape.config.num_experts_per_tok * shape.config.hidden_size * width
        seconds += 2 * routed * experts / shape.experts_in_a_layer / rates.direct(system, layout.expert_ranks)
    return seconds


class Segment(NamedTuple):
    context: int  # the prompt and the completion so far
    tokens: int


def _generation_seconds(plan: Plan, rates: Rates, steps: Sequence[Lengths]) -> list[float]:
    """Estimate each step's generation time, as if the steps repeated forever. The slowest engine sets the time."""
    schedule, prompt, engine = plan.config.rollout.schedule, prompt_length(plan.config), _Engine(plan, rates)
    seconds = []
    for version in range(schedule.segments, schedule.segments + len(steps)):
        (segments,) = schedule.waves(version)
        work = [
            Segment(prompt + done, min(schedule.segment_tokens, length - done))
            for step, done in ((step, segment * schedule.segment_tokens) for step, segment in segments.items())
            for group in steps[step % len(steps)]
            for length in group
            if length > done
        ]
        seconds.append(max(map(engine.seconds, plan.layout.split_among_engines(work))))
    return seconds


class _Engine:
    """Simulate vLLM's scheduler: admit segments in order while they fit, and decode one token of each per pass.

    When the KV cache is full, the newest segment is preempted, and must be prefilled again later.
    """

    def __init__(self, plan: Plan, rates: Rates) -> None:
        shape, ranks, system = plan.shape, plan.layout.engine.ranks, plan.config.system
        held, token_bytes = plan.peaks["generating"], cache_token_bytes(system, shape, plan.dtype.itemsize, ranks)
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
                seconds += self._prefill(waiting[0].context)
                running = np.vstack([running, waiting.popleft()])
            count, cached = len(running), int(running[:, 0].sum())
            passes = min(int(running[:, 1].min()), (self._cache_tokens - cached) // count)
            seconds += passes * self._decode_pass(count, cached + count * passes / 2)
            running += passes, -passes
            running = running[running[:, 1] > 0]
            while running[:, 0].sum() + len(running) > self._cache_tokens:
                waiting.appendleft(Segment(*running[-1].tolist()))
                running = running[:-1]
        return seconds

    def _has_room(self, running: np.ndarray, segment: Segment) -> bool:
        after_a_pass = running[:, 0].sum() + len(running) + segment.context + 1
        return len(running) < self._slots and after_a_pass <= self._cache_tokens

    def _prefill(self, context: int) -> float:
        """Time a prefill. A weight sync empties the KV cache, so each segment prefills its whole context."""
        return self._shape.training_flops(context, []) / 3 / self._flop_rate + context * self._reduction_seconds

    def _decode_pass(self, sequences: int, cached_tokens: float) -> float:
        """Time a decode pass. The matmuls are bound by memory or by compute, and attention then reads the KV cache."""
        products = max(self._weights_seconds, sequences * self._token_seconds)
        return products + cached_tokens * self._cached_token_seconds + sequences * self._reduction_seconds
