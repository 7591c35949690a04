"""Compare results of `bench`. Only results that used the same workload are compared."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.output.energy import SOURCES
from reasoning_grpo.tools.bench.result import ROWS, BenchResult
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.packages.privacy import masked

# These decide the tokens of a step, and what is computed on them.
WORKLOAD_KEYS = [
    *("prompts_per_step", "data.max_prompt_tokens", "rollout.max_new_tokens"),
    *("loss.kl_weight", "loss.mask_truncated", "optimizer.updates_per_step", "optimizer.mini_batches"),
    *(name for name in KEYS if name.startswith(("selection.", "bench."))),
]
SIZE_KEYS = ["system.ranks", "system.nodes", "system.rollout_ranks", "system.engine_devices"]
SYSTEM_PREFIXES = ("system.", "rollout.max_lag", "rollout.segments")
COMPARED_ROWS = {
    "relative_speed": ("Speedup over the workload's first result", ".2f"),
    "cost_per_million_tokens": ("Cost per million generated tokens", ".3g"),
}
# These end the keys of "scaling" in `report --json`, so their wording stays.
STRONG_SCALING, WEAK_SCALING = "the same work", "a batch that grows with it"


@dataclass
class System:
    name: str
    result: BenchResult
    workload: int  # numbered from 1, in the order of the results
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Scaling:
    label: str
    efficiency: dict[int, float]  # by device count: the throughput per device, relative to that of the smallest count


def compare(results: Sequence[BenchResult], prices: Sequence[float]) -> list[System]:
    """Group the results by workload, and add speedups and costs. `prices` is empty, or one per result."""
    systems: list[System] = []
    for index, result in enumerate(results):
        system = System(f"{index + 1}: {_name(result)}", result, _workload_of(result, systems), dict(result.figures))
        systems.append(system)
        baseline = by_workload(systems)[system.workload][0]
        system.metrics["relative_speed"] = baseline.result.step_seconds / result.step_seconds
        if prices:
            price_per_second = prices[index] / 3600  # of one device
            system.metrics["cost_per_million_tokens"] = price_per_second / result.tokens_per_second_per_device * 1e6
    return systems


def by_workload(systems: Sequence[System]) -> dict[int, list[System]]:
    workloads = defaultdict(list)
    for system in systems:
        workloads[system.workload].append(system)
    return workloads


def workload_notes(systems: Sequence[System]) -> list[str]:
    """Say how each other workload differs from the first."""
    first, *others = by_workload(systems).values()
    notes = []
    for other, *_ in others:
        differences = next(filter(None, (_workload_differences(system.result, other.result) for system in first)))
        details = "; ".join(
            f"{name} is {_text(name, value)}, not {_text(name, first_value)}"
            for name, (first_value, value) in differences.items()
        )
        notes.append(
            f"Workload {other.workload} differs from workload 1, so their results cannot be compared: {details}."
        )
    return notes


def scalings(systems: Sequence[System]) -> list[Scaling]:
    """Compute the strong and weak scaling of the systems that differ only in their number of devices."""
    curves = []
    for kind in (STRONG_SCALING, WEAK_SCALING):
        remaining = sorted(systems, key=lambda system: system.result.devices)
        while remaining:
            base = remaining.pop(0)
            larger = [system for system in remaining if _scaling_kind(base.result, system.result) == kind]
            remaining = [system for system in remaining if system not in larger]
            rates = {system.result.devices: system.result.tokens_per_second_per_device for system in (base, *larger)}
            if larger:
                efficiency = {devices: rate / rates[base.result.devices] for devices, rate in rates.items()}
                curves.append(Scaling(f"{base.name}, on {kind}", efficiency))
    return curves


def display_rows(systems: Sequence[System]) -> list[list[str]]:
    """Format a table with a column per system, and a row per metric and per key in which the systems differ."""
    rows = [["", *(system.name for system in systems)]]
    rows += [[label, *cells] for label, cells in _descriptions(systems).items()]
    for name, (label, form) in (ROWS | COMPARED_ROWS).items():
        if any(name in system.metrics for system in systems):
            rows.append([label, *(_cell(system, name, form) for system in systems)])
    return rows


def csv_rows(systems: Sequence[System]) -> list[list[Any]]:
    """Return a header, and then a row of plain numbers per system."""
    columns: dict[str, list[Any]] = {"system": [system.name for system in systems], **_descriptions(systems)}
    for name in ROWS | COMPARED_ROWS:
        if any(name in system.metrics for system in systems):
            columns[name] = [system.metrics.get(name) for system in systems]
        if any(name in system.result.spread for system in systems):
            columns[f"{name}_deviation"] = [_deviation(system, name) for system in systems]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _workload_of(result: BenchResult, earlier: Sequence[System]) -> int:
    workloads = by_workload(earlier)
    for workload, members in workloads.items():
        if not any(_workload_differences(member.result, result) for member in members):
            return workload
    return len(workloads) + 1


def _workload_differences(first: BenchResult, second: BenchResult) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in ("model", "seed", "steps")}
    if first.config and second.config:
        pairs |= {key: (_setting(first, key), _setting(second, key)) for key in WORKLOAD_KEYS}
    else:  # without both configs, compare the token counts
        pairs["benchmark"] = first.benchmark, second.benchmark
        pairs |= {
            name: (first.figures.get(name), second.figures.get(name)) for name in ("generated_tokens", "trained_tokens")
        }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _descriptions(systems: Sequence[System]) -> dict[str, list[str]]:
    """Describe each system, by row label. The labels are also released keys of the CSV and JSON output."""
    results = [system.result for system in systems]
    rows = {
        "Work": [
            printable(f"{system.workload}: {system.result.benchmark}, {system.result.model}") for system in systems
        ],
        "Devices": [printable(f"{result.devices} × {result.device}, {result.precision}") for result in results],
        "Engine and trainer": [printable(f"{result.engine}, {result.trainer}") for result in results],
    }
    if any(result.energy_source for result in results):
        rows["Energy is from"] = [SOURCES.get(result.energy_source or "", "–") for result in results]
    for key in _differing_keys([result for result in results if result.config]):
        rows[key] = [_text(key, _setting(result, key)) if result.config else "not known" for result in results]
    return rows


def _differing_keys(results: Sequence[BenchResult]) -> list[str]:
    keys = [key for key in KEYS if key.startswith(SYSTEM_PREFIXES)]
    return [key for key in keys if len({json.dumps(_setting(result, key), sort_keys=True) for result in results}) > 1]


def _scaling_kind(base: BenchResult, other: BenchResult) -> str | None:
    is_same_hardware = (base.device, base.engine, base.precision) == (other.device, other.engine, other.precision)
    if not (base.config and other.config and is_same_hardware and other.devices > base.devices):
        return None
    if set(_differing_keys([base, other])) - set(SIZE_KEYS):
        return None
    differences = _workload_differences(base, other)
    if not differences:
        return STRONG_SCALING
    small, large = differences.pop("prompts_per_step", (None, None))
    grows_with_devices = isinstance(small, int) and small * other.devices / base.devices == large
    return WEAK_SCALING if grows_with_devices and not differences else None


def _setting(result: BenchResult, key: str) -> Any:
    """Return a config value, or the default of a key that is newer than the result."""
    prefix, declared = f"{key}.", KEYS[key].field
    options = {name.removeprefix(prefix): value for name, value in result.config.items() if name.startswith(prefix)}
    value = result.config.get(key, options or (None if declared.is_required() else declared.default))
    return json.loads(json.dumps(value, default=str))


def _name(result: BenchResult) -> str:
    platform = result.config.get("submission.platform", "unnamed")
    file_name = result.path.absolute().parent.name if result.path.name == "bench.json" else result.path.stem
    return printable(file_name if platform == "unnamed" else platform)[:60]


def _text(key: str, value: Any) -> str:
    value = masked(key, value)
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:120]


def _deviation(system: System, name: str) -> float | None:
    spread = system.result.spread.get(name)
    return spread.deviation if spread else None


def _cell(system: System, name: str, form: str) -> str:
    if name not in system.metrics:
        return "–"
    deviation = _deviation(system, name)
    return format(system.metrics[name], form) + ("" if deviation is None else f" ± {deviation:{form}}")
