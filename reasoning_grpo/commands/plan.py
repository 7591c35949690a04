"""`plan`: the layout and the memory of a benchmark on a system, without loading a weight."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.distributed.layout import EngineLayout, accelerator_bytes, engine_layout
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model_config, require_trainable
from reasoning_grpo.models.shape import ModelShape, model_shape
from reasoning_grpo.planning.memory import Parts, peaks

GIB = 2**30


@dataclass(frozen=True)
class Plan:
    config: Config
    shape: ModelShape
    layout: EngineLayout
    accelerator: float | None
    peaks: dict[str, Parts]

    @property
    def capacity(self) -> float:
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.accelerator or host / self.config.system.ranks_per_node

    @property
    def shortfall(self) -> float:
        """Bytes that are missing, on the device and within the engine's share of it."""
        missing = [sum(parts.values()) - self.capacity for parts in self.peaks.values()]
        if self.accelerator:
            engine = sum(size for part, size in self.peaks["generating"].items() if part.startswith("engine"))
            missing.append(int(engine - self.config.system.engine_memory * self.accelerator))
        return sum(max(0, size) for size in missing)


def make_plan(config: Config, folder: Path) -> Plan:
    shape, layout = model_shape(folder), engine_layout(config.system, folder)
    accelerator = accelerator_bytes(config.system)
    return Plan(config, shape, layout, accelerator, peaks(config, shape, layout, accelerator))


def plan(config: Config, as_json: bool) -> int:
    folder = fetch_model_config(config.model)
    require_trainable(folder)
    asked = make_plan(config, folder)
    changes, best = _remedies(asked, folder)
    if as_json:
        sizes = {phase: {part: size / GIB for part, size in parts.items()} for phase, parts in asked.peaks.items()}
        summary = {"fits": not asked.shortfall, "parameters": asked.shape.count(), "engine_ranks": asked.layout.ranks}
        advice = None if best.shortfall else changes
        print(json.dumps(summary | {"capacity_gib": asked.capacity / GIB, "gib": sizes, "change": advice}))
    else:
        print(*_layout_lines(asked), "", *_memory_lines(asked), "", _verdict(asked, changes, best), sep="\n")
    return 1 if asked.shortfall else 0


def _remedies(current: Plan, folder: Path) -> tuple[dict[str, Any], Plan]:
    """Changes of free keys, cheapest first, each kept only if it helps."""
    system = current.config.system
    options: list[dict[str, Any]] = [
        {"system.engine_tensor_parallel": None},
        {"system.shard_ranks": None},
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


def _layout_lines(plan: Plan) -> Iterator[str]:
    system, layout = plan.config.system, plan.layout
    precision = "fp32" if system.full_precision(not plan.accelerator) else "bfloat16"
    device = "accelerator" if plan.accelerator else "CPU"
    yield f"{plan.config.benchmark}: {plan.shape.count() / 1e9:.3g} billion parameters, in {precision}"
    yield f"Ranks:    {system.nodes} × {system.ranks_per_node} (nodes × {device} ranks)"
    yield f"Training: {system.training_ranks // system.shards} × {system.shards} (copies of the model × shards)"
    yield (
        f"Rollout:  {system.generating_ranks // layout.ranks} × {layout.ranks} (engines × ranks), "
        + ("on ranks of their own" if system.rollout_ranks else "on the trainers' ranks")
        + (", with expert parallelism" if layout.expert_parallel else "")
    )


def _memory_lines(plan: Plan) -> Iterator[str]:
    phases = plan.peaks.values()
    yield f"{'Estimated GiB on one rank':26}" + "".join(f"{phase:>12}" for phase in plan.peaks)
    for part in dict.fromkeys(part for parts in phases for part in parts):
        yield f"  {part:24}" + "".join(f"{parts[part] / GIB:12.2f}" if part in parts else " " * 12 for parts in phases)
    yield f"  {'total':24}" + "".join(f"{sum(parts.values()) / GIB:12.2f}" for parts in phases)


def _verdict(asked: Plan, changes: dict[str, Any], best: Plan) -> str:
    room = f"{asked.capacity / GIB:.1f} GiB a rank"
    if not asked.shortfall:
        return f"It fits in {room}."
    if not best.shortfall:
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in changes.items())
        return f"It does not fit in {room}. It would with: {settings}"
    parts = best.peaks["training"]
    text = f"It does not fit in {room}, and no change of system keys mends that."
    if best.shape.has_experts and max(parts, key=parts.__getitem__) == "gathered layers":
        text += (
            "\nEach trainer gathers a whole layer with all its experts, however many ranks there are. "
            "This model needs expert parallelism in the trainer, which is not implemented."
        )
    return f"{text}\nUse devices with more memory, or a smaller model."
