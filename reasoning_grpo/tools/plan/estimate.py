"""Combine the memory plan, the weight sync's traffic and the step time into the result of `plan`."""

from dataclasses import asdict, dataclass
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.models.files import fetch_model_config, require_room, require_trainable
from reasoning_grpo.runtime.output.metrics import length_metrics
from reasoning_grpo.tools.bench.lengths import require_possible_lengths
from reasoning_grpo.tools.plan.plan import Plan, make_plan, remedies
from reasoning_grpo.tools.plan.step_time import Rates, draw_lengths, step_seconds

GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    changes: dict[str, Any] | None  # free keys that make it fit: empty if it fits already, None if none would
    max_sent_bytes: float  # by any rank in one weight sync
    max_received_bytes: float
    seconds: dict[str, float] | None  # per step, by phase; None on a CPU
    rates: Rates
    lengths: dict[str, int]  # statistics of the assumed completion lengths

    @property
    def fits(self) -> bool:
        return not self.plan.shortfall

    @property
    def passing_weights_gb(self) -> float:
        return self.plan.shape.count() * self.plan.dtype.itemsize / 1e9

    def as_json(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "fits": self.fits,
            "parameters": plan.shape.count(),
            "engine_ranks": plan.layout.engine.ranks,
            "expert_ranks": plan.layout.expert_ranks,
            "engine_sleeps": plan.layout.engine.sleeps and not plan.config.system.rollout_ranks,
            "capacity_gib": plan.capacity / GIB,
            "gib": {phase: {part: size / GIB for part, size in parts.items()} for phase, parts in plan.peaks.items()},
            "change": self.changes,
            "sync_gb": {"most_sent": self.max_sent_bytes / 1e9, "most_received": self.max_received_bytes / 1e9},
            "passing_weights_gb": self.passing_weights_gb,
            "estimated_seconds": self.seconds,
            "assumed_rates": asdict(self.rates),
            "assumed_lengths": self.lengths,
        }


def make_estimate(config: Config, rates: Rates) -> Estimate:
    """Estimate a benchmark on a system from the model's config.json alone."""
    folder = fetch_model_config(config.model)
    require_trainable(folder, config.max_sequence_length)
    require_room(folder, config.max_sequence_length)
    require_possible_lengths(config)
    plan = make_plan(config, folder)
    changes, best = remedies(plan, folder)
    traffic = plan_transfers(folder, plan.layout, plan.dtype, config.system.sync_bucket_mib).traffic()
    sent, received = (max(by_rank.values()) for by_rank in traffic)
    steps = draw_lengths(config)
    lengths = length_metrics(length for step in steps for group in step for length in group)
    seconds = step_seconds(plan, rates, max(sent, received), steps) if plan.accelerator else None
    return Estimate(plan, None if best.shortfall else changes, sent, received, seconds, rates, lengths)
