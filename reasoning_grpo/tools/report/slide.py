"""Write the page that compares results of `bench`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from reasoning_grpo.activity import ROLLOUT_PHASES
from reasoning_grpo.tools.report.charts import STACKED_PHASES
from reasoning_grpo.tools.report.comparison import Scaling, System, by_workload, display_rows, scalings, workload_notes
from reasoning_grpo.tools.report.drawing import Draw, draw_all, write_page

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
        charts: dict[str, Draw] = {"Step time by phase (s)": partial(_phases, members)}
        charts |= {title: partial(_bars, members, name) for name, title in BARS.items()}
        sections[f"Workload {workload}: {members[0].result.benchmark}, {members[0].result.model}"] = draw_all(charts)
    if curves := {f"Efficiency of {scaling.label}": partial(_scaling, scaling) for scaling in scalings(systems)}:
        sections["Scaling"] = draw_all(curves)
    write_page("slide.html", path, rows=display_rows(systems), notes=workload_notes(systems), sections=sections)


def _phases(systems: Sequence[System], axes: Axes) -> None:
    starts = [0.0] * len(systems)
    for index, phase in enumerate(STACKED_PHASES):
        widths = [_exposed_seconds(system, phase) for system in systems]
        if max(widths) > 0.002 * max(system.result.step_seconds for system in systems):
            axes.barh(range(len(systems)), widths, 0.7, starts, color=f"C{index}", label=phase.replace("_", " "))
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    _name_rows(axes, [system.name for system in systems])


def _exposed_seconds(system: System, phase: str) -> float:
    """Return a phase's part of the step time. Disaggregated rollouts count only as the trainer's wait for them."""
    if phase in ROLLOUT_PHASES and system.metrics.get("waiting_seconds"):
        return 0
    return system.metrics.get(f"{phase}_seconds", 0)


def _bars(systems: Sequence[System], name: str, axes: Axes) -> None:
    """Draw one bar per system, with a line for the range over its steps."""
    measured = [system for system in systems if name in system.metrics]
    for row, system in enumerate(measured):
        axes.barh(row, system.metrics[name], 0.7, color=f"C{systems.index(system)}")
        if spread := system.result.spread.get(name):
            axes.plot([spread.min, spread.max], [row, row], color="#333333", marker="|")
    marks = [
        " (GPUs only)" if name == "joules_per_token" and system.result.energy_source == "board" else ""
        for system in measured
    ]
    _name_rows(axes, [system.name for system in measured], marks)


def _scaling(scaling: Scaling, axes: Axes) -> None:
    sizes, efficiencies = list(scaling.efficiency), list(scaling.efficiency.values())
    axes.plot(sizes, efficiencies, "o-")
    axes.set(xscale="log", xlabel="devices", ylim=(0, 1.1 * max(efficiencies)))
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()


def _name_rows(axes: Axes, names: Sequence[str], marks: Sequence[str] = ()) -> None:
    labels = [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
    axes.set_yticks(
        range(len(names)), [label + mark for label, mark in zip(labels, marks or [""] * len(names), strict=True)]
    )
    axes.set(ylim=(len(names) - 0.4, -0.6), xlim=(0, None))
