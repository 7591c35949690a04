"""Combine the memory plan and the step time into an estimate, and price runs in device-hours."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import MIN_RUNS
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import fetch_model_config, require_room, require_trainable
from reasoning_grpo.output.metrics import length_metrics
from reasoning_grpo.tools.bench.lengths import require_possible_lengths
from reasoning_grpo.tools.bench.result import bench_file, read_bench_result
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.plan.calibration import Study, batch_sizes
from reasoning_grpo.tools.plan.fit import Plan, make_plan, remedies
from reasoning_grpo.tools.plan.step_time import Rates, step_seconds, synthetic_lengths

GIB = 2**30
# A step time that was measured with other values of these says nothing about this benchmark.
WORK_KEYS = ["rollout.max_new_tokens", "selection.group_size", "selection.candidates", "optimizer.updates_per_step"]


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
    steps = synthetic_lengths(config)
    lengths = length_metrics(length for step in steps for group in step for length in group)
    seconds = step_seconds(plan, rates, max(sent, received), steps) if plan.accelerator else None
    return Estimate(plan, None if best.shortfall else changes, sent, received, seconds, rates, lengths)


class DeviceHours(NamedTuple):
    least: float  # if every run passes its first evaluation
    most: float  # if every run goes on to max_steps

    def __str__(self) -> str:
        least, most = (f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" for hours in self)
        return most if least == most else f"{least} to {most}"


@dataclass(frozen=True)
class Pace:
    """The cost of training, which is taken to grow in proportion to the batch."""

    step_seconds: float
    prompts_per_step: int
    devices: int
    is_measured: bool

    def device_hours(self, config: Config, is_open_ended: bool = False) -> DeviceHours:
        per_step = self.step_seconds * config.prompts_per_step / self.prompts_per_step * self.devices / 3600
        least_steps = config.max_steps if is_open_ended else min(config.next_evaluation(after=0), config.max_steps)
        return DeviceHours(least_steps * per_step, config.max_steps * per_step)

    def total(self, configs: Sequence[Config], is_open_ended: bool = False) -> DeviceHours:
        costs = [self.device_hours(config, is_open_ended) for config in configs]
        return DeviceHours(sum(cost.least for cost in costs), sum(cost.most for cost in costs))

    def describe(self) -> str:
        return (
            f"From {'a measured' if self.is_measured else 'an estimated'} step time of {self.step_seconds:.3g} s at "
            f"{self.prompts_per_step} prompts on {self.devices} devices. Start-up and evaluations are not counted."
        )


def estimated_pace(estimate: Estimate) -> Pace | None:
    config = estimate.plan.config
    if not estimate.seconds:
        return None
    return Pace(estimate.seconds["step"], config.prompts_per_step, config.system.devices, is_measured=False)


def measured_pace(config: Config, path: Path) -> Pace:
    if not (file := bench_file(path)):
        raise BadInput(f"--bench: {path} holds no bench.json.", "Give a folder that `bench` made.")
    result = read_bench_result(file)
    # `bench` logs a local model by its absolute path.
    differing = [] if Path(result.model).name == Path(config.model.name).name else ["model.name"]
    differing += [key for key in WORK_KEYS if result.config.get(key, KEYS[key].field.default) != config.value(key)]
    prompts = result.config.get("prompts_per_step")
    if differing or type(prompts) is not int or prompts < 1:
        cause = f"--bench: {printable(file)} measured other work: {', '.join(differing or ['prompts_per_step'])}."
        raise BadInput(cause, "Run `bench` with this benchmark and these keys.")
    return Pace(result.step_seconds, prompts, result.devices, is_measured=True)


def costs(config: Config, pace: Pace, study: Study) -> dict[str, DeviceHours]:
    priced = {"run": pace.device_hours(config), "submission": pace.total([config] * MIN_RUNS)}
    with suppress(BadInput):  # `calibrate` would refuse these keys
        is_open_ended = config.eval.provisional  # without a target, each run goes on to max_steps
        runs = [batch for batch, seeds in batch_sizes(config, study, is_open_ended) for _ in range(seeds)]
        priced["calibration"] = pace.total(runs, is_open_ended)
    return priced
