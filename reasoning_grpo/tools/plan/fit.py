"""Decide whether a benchmark fits a system's memory, and find free keys that would make it fit."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from reasoning_grpo.config import Config, changed
from reasoning_grpo.distributed.devices import accelerator_bytes, compute_dtype
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.memory import Parts, layout_with_sleep, peaks
from reasoning_grpo.launch.sizing import rank_bytes
from reasoning_grpo.models.shape import ModelShape, model_shape


@dataclass(frozen=True)
class Plan:
    config: Config
    shape: ModelShape
    layout: Layout
    accelerator: float | None
    peaks: dict[str, Parts]

    @property
    def capacity(self) -> float:
        return rank_bytes(self.config.system)

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.config.system, on_cpu=not self.accelerator)

    @property
    def shortfall(self) -> float:
        """The bytes that are missing, on the device and within the engine's memory fraction."""
        missing = [sum(parts.values()) - self.capacity for parts in self.peaks.values()]
        if self.accelerator:
            engine = sum(size for part, size in self.peaks["generating"].items() if part.startswith("engine"))
            missing.append(int(engine - self.config.system.engine_memory * self.accelerator))
        return sum(max(0, size) for size in missing)


def make_plan(config: Config, folder: Path) -> Plan:
    shape, layout = model_shape(folder), layout_with_sleep(config, folder)
    accelerator = accelerator_bytes(config.system)
    if config.system.needs_accelerator and not accelerator:
        raise BadInput(f"This host has no {config.system.device} device to measure. Set system.device_memory_gib.")
    return Plan(config, shape, layout, accelerator, peaks(config, shape, layout, accelerator))


def remedies(asked: Plan, folder: Path) -> tuple[dict[str, Any], Plan]:
    """Find changes of free keys that make a plan fit on the fewest ranks, or else those that come closest."""
    if not asked.shortfall:
        return {}, asked
    system, best = asked.config.system, asked
    for times in (1, 2, 4, 8, 16, 32, 64) if asked.accelerator else (1,):
        ranks = system.ranks * times
        nodes = max(1, ranks // max(8, system.ranks_per_node)) if times > 1 else system.nodes
        size = {"system.ranks": ranks, "system.nodes": nodes, "system.rollout_ranks": system.rollout_ranks * times}
        if start := _changed_plan(asked, size, folder):
            best = min(best, _smallest(start, folder), key=lambda plan: plan.shortfall)
        if not best.shortfall:
            break
    for key in _changes(asked, best):  # a later change may have made an earlier one needless
        undone = _changed_plan(best, {key: asked.config.value(key)}, folder)
        if key not in size and undone and undone.shortfall <= best.shortfall:
            best = undone
    return _changes(asked, best), best


def _smallest(current: Plan, folder: Path) -> Plan:
    """Try changes that need no more ranks, cheapest first, and keep each change that reduces the shortfall."""
    system = current.config.system
    options: list[dict[str, Any]] = [
        {"system.engine_tensor_parallel": None},
        {"system.engine_sleeps": None},
        {"system.shard_ranks": None},
        {"system.expert_ranks": None},
        {"system.expert_ranks": math.gcd(system.training_ranks, current.shape.experts or 1)},
        {"system.keep_gathered": False},
        {"system.engine_expert_parallel": True},
        *({"system.micro_batch_tokens": system.micro_batch(not current.accelerator) // part or 1} for part in (2, 4)),
        {"system.activation_checkpointing": True},
        {"system.micro_batch_tokens": current.config.max_sequence_length},
        *(
            {"system.engine_memory": fraction, "system.engine_tensor_parallel": ranks}
            for ranks in (system.engine_tensor_parallel, None)
            for fraction in (0.6, 0.8, 0.9, 0.4, 0.3, 0.2, 0.15)
        ),
    ]
    for option in options:
        candidate = _changed_plan(current, option, folder)
        if candidate and candidate.shortfall < current.shortfall:
            current = candidate
    return current


def _changed_plan(plan: Plan, changes: dict[str, Any], folder: Path) -> Plan | None:
    try:
        return make_plan(changed(plan.config, changes), folder)
    except BadInput:
        return None


def _changes(before: Plan, after: Plan) -> dict[str, Any]:
    return {key: value for key, value in after.config.values().items() if value != before.config.value(key)}
