"""Write the page that compares results of `bench`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from reasoning_grpo.tools.bench.result import ROWS
from reasoning_grpo.tools.report.comparison import (
    COMPARED_ROWS,
    Scaling,
    System,
    by_workload,
    display_rows,
    scalings,
    workload_notes,
)
from reasoning_grpo.tools.report.phases import STACKED_PHASES, exposed, stacked_bars
from reasoning_grpo.tools.report.rendering import Plot, render_all, write_page

NEUTRAL = "#a9b4c2"  # on this page a colour means a phase, and the axes name the systems
BARS = {
    "tokens_per_second_per_device": "Throughput (generated tokens/s per device)",
    "training_mfu": "Training MFU",
    "slot_use": "Decoding slot utilization",
    "peak_memory_gib": "Peak memory per rank (GiB)",
    "joules_per_token": "Energy per generated token (J)",
    "cost_per_million_tokens": "Cost per million generated tokens",
}


def write_slide(systems: Sequence[System], path: Path) -> None:
    sections = {}
    for workload, members in by_workload(systems).items():
        charts: dict[str, Plot] = {"Step time by phase (s)": partial(_phases, members)}
        charts |= {title: partial(_bars, members, name) for name, title in BARS.items()}
        heading = f"Workload {workload}: {members[0].result.benchmark}, {members[0].result.model}"
        sections[heading] = render_all(charts, heading)
    if curves := {f"Efficiency of {scaling.label}": partial(_scaling, scaling) for scaling in scalings(systems)}:
        sections["Scaling"] = render_all(curves, "Throughput per device, relative to the fewest devices")
    headlines = [_headline(members, is_only=len(members) == len(systems)) for members in by_workload(systems).values()]
    rows, notes = display_rows(systems), workload_notes(systems)
    write_page("slide.html", path, headlines=headlines, rows=rows, notes=notes, sections=sections)


def _headline(systems: Sequence[System], is_only: bool) -> str:
    """State the result on one workload."""
    first, *others = sorted(systems, key=lambda system: system.result.step_seconds)
    prefix = "" if is_only else f"Workload {first.workload}. "
    if not others:
        return f"{prefix}{first.name} takes {first.result.step_seconds:.3g} s per step"
    second = others[0]
    fast, slow = (system.result.spread.get("step_seconds") for system in (first, second))
    ratio = second.result.step_seconds / first.result.step_seconds
    headline = f"{prefix}{first.name} is fastest, at {ratio:.2f}× the speed of {second.name}"
    if fast and slow and fast.max >= slow.min:
        headline += ", though their step times overlap"
    return headline


def _phases(systems: Sequence[System], axes: Axes) -> None:
    times = [{phase: system.metrics.get(f"{phase}_seconds", 0) for phase in STACKED_PHASES} for system in systems]
    for row, (system, end) in enumerate(zip(systems, stacked_bars(axes, list(map(exposed, times))), strict=True)):
        _label(axes, row, end, f"{system.result.step_seconds:.3g}")
    axes.set_xlabel("seconds")
    _name_rows(axes, [system.name for system in systems])


def _label(axes: Axes, row: int, end: float, text: str) -> None:
    axes.annotate(text, (end, row), xytext=(4, 0), textcoords="offset points", va="center")


def _bars(systems: Sequence[System], name: str, axes: Axes) -> None:
    """Plot one bar per system, with a line for the range over its steps."""
    measured, (_, form) = [system for system in systems if name in system.metrics], (ROWS | COMPARED_ROWS)[name]
    for row, system in enumerate(measured):
        axes.barh(row, system.metrics[name], 0.7, color=NEUTRAL)
        end = system.metrics[name]
        if spread := system.result.spread.get(name):
            axes.plot([spread.min, spread.max], [row, row], color="#333333", marker="|")
            end = max(end, spread.max)
        _label(axes, row, end, format(system.metrics[name], form))
    if form.endswith("%"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    marks = [
        " (GPUs only)" if name == "joules_per_token" and system.result.energy_source == "board" else ""
        for system in measured
    ]
    _name_rows(axes, [system.name for system in measured], marks)


def _scaling(scaling: Scaling, axes: Axes) -> None:
    sizes, efficiencies = list(scaling.efficiency), list(scaling.efficiency.values())
    axes.plot(sizes, efficiencies, "o-", color=NEUTRAL)
    axes.set(xscale="log", xlabel="devices", ylim=(0, 1.1 * max(efficiencies)))
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()


def _name_rows(axes: Axes, names: Sequence[str], marks: Sequence[str] = ()) -> None:
    labels = [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
    axes.set_yticks(
        range(len(names)), [label + mark for label, mark in zip(labels, marks or [""] * len(names), strict=True)]
    )
    axes.set(ylim=(len(names) - 0.4, -0.6), xlim=(0, 1.15 * axes.get_xlim()[1]))  # with room for the values
