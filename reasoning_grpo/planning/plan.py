"""Whether a benchmark fits a system, and which free keys would make it fit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.sizing import choose_layout, rank_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.shape import ModelShape, model_shape
from reasoning_grpo.planning.memory import Parts, peaks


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
    def shortfall(self) -> float:
        """Bytes that are missing, on the device and within the engine's share of it."""
        missing = [sum(parts.values()) - self.capacity for parts in self.peaks.values()]
        if self.accelerator:
            engine = sum(size for part, size in self.peaks["generating"].items() if part.startswith("engine"))
            missing.append(int(engine - self.config.system.engine_memory * self.accelerator))
        return sum(max(0, size) for size in missing)


def make_plan(config: Config, folder: Path) -> Plan:
    shape, layout = model_shape(folder), choose_layout(config.system, folder)
    accelerator = accelerator_bytes(config.system)
    if config.system.needs_accelerator and not accelerator:
        raise BadInput(f"This host has no {config.system.device} device to measure. Set system.device_memory_gib.")
    return Plan(config, shape, layout, accelerator, peaks(config, shape, layout, accelerator))


def remedies(current: Plan, folder: Path) -> tuple[dict[str, Any], Plan]:
    """Changes of free keys, cheapest first, each kept only if it helps."""
    system = current.config.system
    options: list[dict[str, Any]] = [
        {"system.engine_tensor_parallel": None},
        {"system.shard_ranks": None},
        {"system.expert_ranks": None},
        {"system.keep_gathered": False},
        {"system.engine_expert_parallel": True},
        *({"system.micro_batch_tokens": system.micro_batch(not current.accelerator) // part or 1} for part in (2, 4)),
        {"system.activation_checkpointing": True},
        {"system.micro_batch_tokens": current.config.max_sequence_length},
        *({"system.engine_memory": share} for share in (0.6, 0.8, 0.9, 0.4, 0.2)),
    ]
    if current.accelerator:
        for times in (2, 4, 8, 16, 32, 64):
            ranks = system.ranks * times
            nodes = max(1, ranks // max(8, system.ranks_per_node))
            options.append(
                {"system.ranks": ranks, "system.nodes": nodes, "system.rollout_ranks": system.rollout_ranks * times}
            )
    start = current.config
    changes: dict[str, Any] = {}
    for option in options:
        try:
            candidate = make_plan(changed(current.config, option), folder)
        except BadInput:
            continue
        if candidate.shortfall < current.shortfall:
            current = candidate
            changes |= {key: value for key, value in option.items() if value != start.value(key)}
    return changes, current
