"""`plan`: the layout, the memory and rough times of a benchmark on a system, without loading a weight."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.models.files import fetch_model_config, require_room, require_trainable
from reasoning_grpo.runtime.output.metrics import length_metrics
from reasoning_grpo.tools.bench.lengths import require_possible_lengths
from reasoning_grpo.tools.plan.plan import Plan, make_plan, remedies
from reasoning_grpo.tools.plan.rates import Rates
from reasoning_grpo.tools.plan.step_time import draw_lengths, step_seconds

GIB = 2**30


def plan(config: Config, as_json: bool, rates: Rates) -> int:
    folder = fetch_model_config(config.model)
    require_trainable(folder, config.max_sequence_length)
    require_room(folder, config.max_sequence_length)
    require_possible_lengths(config)
    asked = make_plan(config, folder)
    changes, best = remedies(asked, folder)
    traffic = plan_transfers(folder, asked.layout, asked.dtype, config.system.sync_bucket_mib).traffic()
    sent, received = (max(by_rank.values()) for by_rank in traffic)
    steps = draw_lengths(config)
    lengths = length_metrics(length for step in steps for group in step for length in group)
    seconds = step_seconds(asked, rates, max(sent, received), steps) if asked.accelerator else None
    if as_json:
        summary = {
            "fits": not asked.shortfall,
            "parameters": asked.shape.count(),
            "engine_ranks": asked.layout.engine.ranks,
            "expert_ranks": asked.layout.expert_ranks,
            "engine_sleeps": asked.layout.engine.sleeps and not config.system.rollout_ranks,
            "capacity_gib": asked.capacity / GIB,
            "gib": {phase: {part: size / GIB for part, size in parts.items()} for phase, parts in asked.peaks.items()},
            "change": None if best.shortfall else changes,
            "sync_gb": {"most_sent": sent / 1e9, "most_received": received / 1e9},
            "estimated_seconds": seconds,
            "assumed_rates": asdict(rates),
            "assumed_lengths": lengths,
        }
        print(json.dumps(summary))
    else:
        sync = f"Sync:     a rank sends at most {sent / 1e9:.3g} GB, and receives at most {received / 1e9:.3g} GB"
        times = [*_time_lines(config, rates, lengths, seconds), ""] if seconds else []
        print(
            *_layout_lines(asked), sync, "", *_memory_lines(asked), "", *times, _verdict(asked, changes, best), sep="\n"
        )
    return 1 if asked.shortfall else 0


def _time_lines(config: Config, rates: Rates, lengths: dict[str, int], seconds: dict[str, float]) -> Iterator[str]:
    yield "Estimated seconds: " + ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in seconds.items())
    yield (
        f"These are estimates, not measurements, for rollout.segments={config.rollout.segments} and "
        f"rollout.max_lag={config.rollout.max_lag}. They assume\n"
        f"answers with a median of {lengths['length_median']} tokens and up to {lengths['length_max']} (the bench.* "
        f"keys), and for each device {rates.tflops:g} TFLOP/s,\n"
        f"{rates.memory_gb:g} GB/s of memory, {rates.nvlink_gb:g} GB/s within its node and {rates.network_gb:g} GB/s "
        "of network."
    )


def _layout_lines(plan: Plan) -> Iterator[str]:
    system, layout = plan.config.system, plan.layout
    precision = "fp32" if system.full_precision(not plan.accelerator) else "bfloat16"
    device = "accelerator" if plan.accelerator else "CPU"
    yield f"{plan.config.benchmark}: {plan.shape.count() / 1e9:.3g} billion parameters, in {precision}"
    yield f"Ranks:    {system.nodes} × {system.ranks_per_node} (nodes × {device} ranks)"
    experts = f", with the experts divided {layout.expert_ranks} ways" if layout.expert_ranks > 1 else ""
    yield f"Training: {layout.replicas} × {layout.shards} (copies of the model × shards){experts}"
    yield (
        f"Rollout:  {len(layout.engines)} × {layout.engine.ranks} (engines × ranks), "
        + ("on ranks of their own" if system.rollout_ranks else "on the trainers' ranks")
        + (", with expert parallelism" if layout.engine.expert_parallel else "")
        + ("" if layout.engine.sleeps else ", awake during training")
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
    return f"It does not fit in {room}, and no change of system keys mends that. Use larger devices or a smaller model."
