"""The page that compares results of `bench`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from reasoning_grpo.tools.report.comparison import Scaling, System, scalings, table, work_notes
from reasoning_grpo.tools.report.drawing import Draw, draw_all, write_page

# With separate workers, the step holds the trainers' wait in the place of the first three.
OWN_PHASES = ["generation", "verification", "selection"]
PHASES = [*OWN_PHASES, "waiting", "training", "weight_sync"]
BARS = {
    "tokens_per_second_per_device": "Generated tokens a second on each device",
    "training_mfu": "Training MFU, as a share",
    "slot_use": "Share of decoding slots in use",
    "peak_memory_gib": "Peak GiB on a rank",
    "joules_per_token": "Joules a generated token",
    "cost_per_million_tokens": "Cost of a million generated tokens",
}


def write_slide(systems: Sequence[System], path: Path) -> None:
    works = {work: [one for one in systems if one.work == work] for work in dict.fromkeys(one.work for one in systems)}
    sections = {}
    for work, alike in works.items():
        charts: dict[str, Draw] = {"Seconds a step, by phase": partial(_phases, alike)}
        charts |= {title: partial(_bars, alike, name) for name, title in BARS.items()}
        sections[f"Work {work}: {alike[0].result.benchmark}, {alike[0].result.model}"] = draw_all(charts)
    if scaled := scalings(systems):
        sections["Scaling"] = draw_all({f"Efficiency of {one.label}": partial(_scaling, one) for one in scaled})
    write_page("slide.html", path, rows=table(systems), notes=work_notes(systems), sections=sections)


def _phases(systems: Sequence[System], axes: Axes) -> None:
    starts = [0.0] * len(systems)
    for index, phase in enumerate(PHASES):
        widths = [
            0 if phase in OWN_PHASES and one.figures.get("waiting_seconds") else one.figures.get(f"{phase}_seconds", 0)
            for one in systems
        ]
        if max(widths) > 0.002 * max(one.result.step_seconds for one in systems):
            axes.barh(range(len(systems)), widths, 0.7, starts, color=f"C{index}", label=phase.replace("_", " "))
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    _name_rows(axes, [one.name for one in systems])


def _bars(systems: Sequence[System], name: str, axes: Axes) -> None:
    """The line on a bar is the range of its steps."""
    measured = [one for one in systems if name in one.figures]
    for row, one in enumerate(measured):
        axes.barh(row, one.figures[name], 0.7, color=f"C{systems.index(one)}")
        if spread := one.result.spread.get(name):
            axes.plot([spread.min, spread.max], [row, row], color="#333333", marker="|")
    marks = [
        " (GPUs alone)" if name == "joules_per_token" and one.result.energy_source == "board" else ""
        for one in measured
    ]
    _name_rows(axes, [one.name for one in measured], marks)


def _scaling(scaling: Scaling, axes: Axes) -> None:
    sizes, shares = list(scaling.efficiency), list(scaling.efficiency.values())
    axes.plot(sizes, shares, "o-")
    axes.set(xscale="log", xlabel="devices", ylim=(0, 1.1 * max(shares)))
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()


def _name_rows(axes: Axes, names: Sequence[str], marks: Sequence[str] = ()) -> None:
    labels = [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
    axes.set_yticks(
        range(len(names)), [label + mark for label, mark in zip(labels, marks or [""] * len(names), strict=True)]
    )
    axes.set(ylim=(len(names) - 0.4, -0.6), xlim=(0, None))
