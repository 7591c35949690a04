"""Sets results of `bench` side by side. Only those that did the same work are compared."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.runtime.output.energy import SOURCES
from reasoning_grpo.tools.bench.result import ROWS, BenchResult
from reasoning_grpo.tools.findings import printable

# These decide the tokens of a step, and what is computed on them.
WORK_KEYS = [
    *("prompts_per_step", "data.max_prompt_tokens", "rollout.max_new_tokens"),
    *("loss.kl_weight", "optimizer.updates_per_step", "optimizer.mini_batches"),
    *(name for name in KEYS if name.startswith(("selection.", "bench."))),
]
SIZE_KEYS = ["system.ranks", "system.nodes", "system.rollout_ranks", "system.engine_devices"]
SYSTEM_PREFIXES = ("system.", "rollout.max_lag", "rollout.segments")
COMPARED_ROWS = {
    "relative_speed": ("Speed, against the first of the same work", ".2f"),
    "cost_per_million_tokens": ("Cost of a million generated tokens", ".3g"),
}


@dataclass
class System:
    name: str
    result: BenchResult
    work: int  # those of the same number did the same work
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Scaling:
    label: str
    efficiency: dict[int, float]  # by the number of devices: a device's rate, against that at the smallest size


def compare(results: Sequence[BenchResult], prices: Sequence[float]) -> list[System]:
    """`prices` has that of a device-hour for each result, or is empty."""
    systems: list[System] = []
    for number, result in enumerate(results):
        alike = [
            work
            for work in dict.fromkeys(one.work for one in systems)
            if not any(work_differences(one.result, result) for one in systems if one.work == work)
        ]
        work = alike[0] if alike else 1 + max((one.work for one in systems), default=0)
        system = System(f"{number + 1}: {_name(result)}", result, work, dict(result.figures))
        systems.append(system)
        first = next(one for one in systems if one.work == work)
        system.figures["relative_speed"] = first.result.step_seconds / result.step_seconds
        if prices:
            system.figures["cost_per_million_tokens"] = (
                prices[number] / 3600 / result.tokens_per_second_per_device * 1e6
            )
    return systems


def work_differences(first: BenchResult, second: BenchResult) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in ("model", "seed", "steps")}
    if first.config and second.config:
        pairs |= {key: (_setting(first, key), _setting(second, key)) for key in WORK_KEYS}
    else:  # without the keys, the tokens must tell
        pairs["benchmark"] = first.benchmark, second.benchmark
        pairs |= {
            name: (first.figures.get(name), second.figures.get(name)) for name in ("generated_tokens", "trained_tokens")
        }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def work_notes(systems: Sequence[System]) -> list[str]:
    notes = []
    for work in dict.fromkeys(one.work for one in systems if one.work > 1):
        own = next(one for one in systems if one.work == work)
        differences = next(filter(None, (work_differences(one.result, own.result) for one in systems if one.work == 1)))
        named = "; ".join(
            f"{name} is {_text(ours)}, not {_text(theirs)}" for name, (theirs, ours) in differences.items()
        )
        notes.append(f"Work {work} is not work 1, so their figures cannot be compared: {named}.")
    return notes


def scalings(systems: Sequence[System]) -> list[Scaling]:
    """Of systems that differ only in size: on the same work, or on a batch that grows with the devices."""
    found = []
    for kind in ("the same work", "a batch that grows with it"):
        left = sorted(systems, key=lambda one: one.result.devices)
        while left:
            base = left.pop(0)
            larger = [one for one in left if _scaling_kind(base.result, one.result) == kind]
            left = [one for one in left if one not in larger]
            rates = {one.result.devices: one.result.tokens_per_second_per_device for one in (base, *larger)}
            if larger:
                efficiency = {devices: rate / rates[base.result.devices] for devices, rate in rates.items()}
                found.append(Scaling(f"{base.name}, on {kind}", efficiency))
    return found


def table(systems: Sequence[System]) -> list[list[str]]:
    """As people read it: a column for each system, and a row for each figure and each key in which they differ."""
    rows = [["", *(one.name for one in systems)]]
    rows += [[label, *cells] for label, cells in _descriptions(systems).items()]
    for name, (label, form) in (ROWS | COMPARED_ROWS).items():
        if any(name in one.figures for one in systems):
            rows.append([label, *(_cell(one, name, form) for one in systems)])
    return rows


def records(systems: Sequence[System]) -> list[list[Any]]:
    """The same for a spreadsheet: a heading, and then a row of plain numbers for each system."""
    columns: dict[str, list[Any]] = {"system": [one.name for one in systems], **_descriptions(systems)}
    for name in ROWS | COMPARED_ROWS:
        if any(name in one.figures for one in systems):
            columns[name] = [one.figures.get(name) for one in systems]
        if any(name in one.result.spread for one in systems):
            columns[f"{name}_deviation"] = [_deviation(one, name) for one in systems]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _descriptions(systems: Sequence[System]) -> dict[str, list[str]]:
    results = [one.result for one in systems]
    rows = {
        "Work": [printable(f"{one.work}: {one.result.benchmark}, {one.result.model}") for one in systems],
        "Devices": [printable(f"{one.devices} × {one.device}, {one.precision}") for one in results],
        "Engine and trainer": [printable(f"{one.engine}, {one.trainer}") for one in results],
    }
    if any(one.energy_source for one in results):
        rows["Energy is from"] = [SOURCES.get(one.energy_source or "", "–") for one in results]
    for key in _differing_keys([one for one in results if one.config]):
        rows[key] = [_text(_setting(one, key)) if one.config else "not known" for one in results]
    return rows


def _differing_keys(results: Sequence[BenchResult]) -> list[str]:
    keys = [key for key in KEYS if key.startswith(SYSTEM_PREFIXES)]
    return [key for key in keys if len({json.dumps(_setting(one, key), sort_keys=True) for one in results}) > 1]


def _scaling_kind(base: BenchResult, other: BenchResult) -> str | None:
    is_same_hardware = (base.device, base.engine, base.precision) == (other.device, other.engine, other.precision)
    if not (base.config and other.config and is_same_hardware and other.devices > base.devices):
        return None
    if set(_differing_keys([base, other])) - set(SIZE_KEYS):
        return None
    differences = work_differences(base, other)
    if not differences:
        return "the same work"
    small, large = differences.pop("prompts_per_step", (None, None))
    grows_alike = isinstance(small, int) and small * other.devices / base.devices == large
    return "a batch that grows with it" if grows_alike and not differences else None


def _setting(result: BenchResult, key: str) -> Any:
    """A key that is younger than the result had its default."""
    inner = {name.removeprefix(f"{key}."): one for name, one in result.config.items() if name.startswith(f"{key}.")}
    declared = KEYS[key].field
    value = result.config.get(key, inner or (None if declared.is_required() else declared.default))
    return json.loads(json.dumps(value, default=str))


def _name(result: BenchResult) -> str:
    platform = result.config.get("submission.platform", "unnamed")
    of_file = result.path.absolute().parent.name if result.path.name == "bench.json" else result.path.stem
    return printable(of_file if platform == "unnamed" else platform)[:60]


def _text(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:120]


def _deviation(system: System, name: str) -> float | None:
    spread = system.result.spread.get(name)
    return spread.deviation if spread else None


def _cell(system: System, name: str, form: str) -> str:
    if name not in system.figures:
        return "–"
    deviation = _deviation(system, name)
    return format(system.figures[name], form) + ("" if deviation is None else f" ± {deviation:{form}}")
