"""`plan`: the layout and the memory of a benchmark on a system, without loading a weight."""

import json
from collections.abc import Iterator
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.models.files import fetch_model_config, require_trainable
from reasoning_grpo.planning.plan import Plan, make_plan, remedies

GIB = 2**30


def plan(config: Config, as_json: bool) -> int:
    folder = fetch_model_config(config.model)
    require_trainable(folder)
    asked = make_plan(config, folder)
    changes, best = remedies(asked, folder)
    if as_json:
        sizes = {phase: {part: size / GIB for part, size in parts.items()} for phase, parts in asked.peaks.items()}
        summary = {"fits": not asked.shortfall, "parameters": asked.shape.count(), "engine_ranks": asked.layout.ranks}
        advice = None if best.shortfall else changes
        print(json.dumps(summary | {"capacity_gib": asked.capacity / GIB, "gib": sizes, "change": advice}))
    else:
        print(*_layout_lines(asked), "", *_memory_lines(asked), "", _verdict(asked, changes, best), sep="\n")
    return 1 if asked.shortfall else 0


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
