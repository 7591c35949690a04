"""`plan`: print the layout, the memory and rough times of a benchmark on a system, without loading a weight."""

import json
from dataclasses import asdict
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import MIN_RUNS
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.plan.calibration import Study
from reasoning_grpo.tools.plan.estimate import (
    GIB,
    DeviceHours,
    Estimate,
    Pace,
    costs,
    estimated_pace,
    make_estimate,
    measured_pace,
)
from reasoning_grpo.tools.plan.fit import Plan
from reasoning_grpo.tools.plan.step_time import Rates

NO_PACE = "For the device-hours on a CPU, measure a step with `bench`, and give its folder with --bench."


def plan(config: Config, as_json: bool, rates: Rates, study: Study, bench: Path | None = None) -> int:
    measured = measured_pace(config, bench) if bench else None
    estimate = make_estimate(config, rates)
    pace = measured or estimated_pace(estimate)
    priced = costs(config, pace, study) if pace else {}
    if as_json:
        device_hours = {name: hours._asdict() for name, hours in priced.items()} or None
        print(json.dumps(estimate.as_json() | {"device_hours": device_hours, "pace": pace and asdict(pace)}))
    else:
        _print_layout(estimate)
        print(f"\n{_memory_table(estimate.plan)}\n")
        _print_times(estimate)
        _print_costs(pace, priced, study)
        print(_verdict(estimate))
    return 0 if estimate.fits else 1


def _print_layout(estimate: Estimate) -> None:
    plan = estimate.plan
    system, layout = plan.config.system, plan.layout
    precision = "fp32" if system.full_precision(not plan.accelerator) else "bfloat16"
    device = "accelerator" if plan.accelerator else "CPU"
    training = f"{layout.replicas} × {layout.shards} (data-parallel replicas × shards)"
    if layout.expert_ranks > 1:
        training += f", with {layout.expert_ranks}-way expert parallelism"
    placement = "disaggregated" if system.rollout_ranks else "colocated"
    rollout = f"{len(layout.engines)} × {layout.engine.ranks} (engines × ranks), {placement}"
    if layout.engine.expert_parallel:
        rollout += ", with expert parallelism"
    if not layout.engine.sleeps:
        rollout += ", awake during training"
    sent, received = estimate.max_sent_bytes / 1e9, estimate.max_received_bytes / 1e9

    count = plan.shape.count()
    size = f"{count / 1e9:.3g} billion" if count >= 1e8 else f"{count:,}"
    print(f"{plan.config.benchmark}: {size} parameters, in {precision}")
    print(f"Ranks:    {system.nodes} × {system.ranks_per_node} (nodes × {device} ranks)")
    print(f"Training: {training}")
    print(f"Rollout:  {rollout}")
    print(f"Sync:     at most {sent:.3g} GB sent and {received:.3g} GB received per rank")
    print(f"Disk:     {estimate.passing_weights_gb:.3g} GB of passing weights per run of a submission")


def _memory_table(plan: Plan) -> str:
    phases = plan.peaks.values()
    rows = []
    for part in dict.fromkeys(part for parts in phases for part in parts):
        rows.append([f"  {part}", *(f"{parts[part] / GIB:.2f}" if part in parts else "" for parts in phases)])
    rows.append(["  total", *(f"{sum(parts.values()) / GIB:.2f}" for parts in phases)])
    return table_text(rows, ["Estimated GiB per rank", *plan.peaks], right_aligned=range(1, len(phases) + 1))


def _print_times(estimate: Estimate) -> None:
    if not estimate.seconds:
        return
    rollout, rates, lengths = estimate.plan.config.rollout, estimate.rates, estimate.lengths
    phases = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in estimate.seconds.items())
    print(
        f"Estimated time per step (s): {phases}\n"
        "These are estimates, not measurements. They assume:\n"
        f"  rollout.segments={rollout.segments} and rollout.max_lag={rollout.max_lag}\n"
        f"  completions with a median of {lengths['length_median']} tokens and a maximum of {lengths['length_max']} "
        "(the bench.* keys)\n"
        f"  per device, {rates.tflops:g} TFLOP/s, {rates.memory_gb:g} GB/s to memory, "
        f"{rates.nvlink_gb:g} GB/s within a node and {rates.network_gb:g} GB/s between nodes\n"
    )


def _print_costs(pace: Pace | None, priced: dict[str, DeviceHours], study: Study) -> None:
    if not pace:
        print(f"{NO_PACE}\n")
        return
    labels = {
        "run": "a run",
        "submission": f"a submission of {MIN_RUNS} runs",
        "calibration": f"a calibration of {study.seeds + 2 * study.other_seeds} runs",
    }
    print("Device-hours, up to the first evaluation or to max_steps:")
    print(table_text([[f"  {labels[name]}", hours] for name, hours in priced.items()]))
    print(f"{pace.describe()}\n")


def _verdict(estimate: Estimate) -> str:
    capacity = f"{estimate.plan.capacity / GIB:.1f} GiB per rank"
    if estimate.fits:
        return f"It fits in {capacity}."
    if estimate.changes is None:
        return f"It does not fit in {capacity}, whatever the system keys. Use larger devices or a smaller model."
    settings = " ".join(f"{key}={json.dumps(value)}" for key, value in estimate.changes.items())
    return f"It does not fit in {capacity}. It would with: {settings}"
