"""The report's charts, as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.report.drawing import Chart, Draw, draw_all
from reasoning_grpo.tools.review.references import References

PHASES = ["generation", "verification", "selection", "waiting", "training", "weight_sync", "evaluation"]
GROUPS = {"groups_kept": "kept", "groups_dropped": "dropped", "groups_rescued": "rescued"}
DIVERGENCES = {"kl": "to the starting model", "sampling_kl": "engine to trainer"}
LENGTHS = {
    "completion_length": "mean",
    "length_median": "median",
    "length_p90": "90%",
    "length_p99": "99%",
    "length_max": "longest",
}
RATES = {
    "tokens_per_second_per_device": "whole step",
    "generation_tokens_per_second_per_device": "generation",
    "training_tokens_per_second_per_device": "training",
}
SHARES = {
    "training_mfu": "MFU",
    "training_mfu_of_peak": "of peak",
    "engine_idle": "engines idle",
    "trainer_idle": "trainers idle",
}
# The same figures, as the official GRPO reference names them.
OFFICIAL_NAMES = {
    "exposed_generation_time": "waiting_seconds",
    "policy_training_time": "training_seconds",
    "weight_sync_time": "weight_sync_seconds",
    "validation_time": "evaluation_seconds",
}


@dataclass(frozen=True)
class Series:
    """A run. Runs that belong together have one colour."""

    log: Log
    label: str
    colour: str
    references: References | None

    def by_step(self, name: str) -> dict[float, float]:
        points = {}
        for event in self.log.all("tracked_stats"):
            stats = event.value if isinstance(event.value, dict) else {}
            value = next((number(stats[key]) for key in stats if OFFICIAL_NAMES.get(key, key) == name), None)
            if value is not None and (step := number(event.metadata.get("step"))) is not None:
                points[step] = value
        return points


def draw_charts(runs: Sequence[Series], targets: Sequence[float]) -> list[Chart]:
    """A chart for which the logs hold nothing is left out."""
    charts: dict[str, Draw] = {
        "Accuracy against time": lambda axes: _accuracy(axes, runs, targets, "minutes"),
        "Accuracy against samples": lambda axes: _accuracy(axes, runs, targets, "samples"),
        "Mean reward": lambda axes: _by_step(axes, runs, "reward"),
        "Tokens in an answer": lambda axes: _several(axes, runs, LENGTHS),
        "Groups after selection": lambda axes: _several(axes, runs, GROUPS),
        "Entropy, in nats a token": lambda axes: _by_step(axes, runs, "entropy"),
        "KL, in nats a token": lambda axes: _several(axes, runs, DIVERGENCES),
        "Share of tokens clipped": lambda axes: _by_step(axes, runs, "clip_fraction"),
        "Time by phase": lambda axes: _phases(axes, runs),
        "Tokens a second on each device": lambda axes: _several(axes, runs, RATES),
        "Training MFU and idle time, as shares": lambda axes: _several(axes, runs, SHARES),
        "Share of decoding slots in use": lambda axes: _by_step(axes, runs, "slot_use"),
        "Seconds that engines wait for the slowest": lambda axes: _by_step(axes, runs, "straggler_seconds"),
        "Peak GiB on a rank": lambda axes: _by_step(axes, runs, "peak_memory_gib"),
    }
    return draw_all(charts)


def _accuracy(axes: Axes, runs: Sequence[Series], targets: Sequence[float], against: str) -> None:
    for run in runs:
        if curve := run.log.curve():
            x = [getattr(point, against) for point in curve]
            axes.plot(
                x, [point.accuracy for point in curve], "o-", color=run.colour, markersize=4, alpha=0.8, clip_on=False
            )
    if not axes.has_data():
        return
    for target in targets:
        axes.axhline(target, color="#333333", linestyle="--", linewidth=1, label=f"target {target:g}")
    if against == "samples":
        bands = {band: run.colour for run in reversed(runs) if (band := _reference_band(run))}
        for index, (band, colour) in enumerate(bands.items()):
            label = None if index else "RCP band: range of the reference runs"
            axes.axvspan(*band, facecolor=colour, edgecolor=colour, alpha=0.15, linewidth=2, label=label)
    highest = axes.dataLim.ymax  # above 1 where the figure is a loss
    axes.set(xlabel=against, ylim=(0, 1 if highest <= 1 else highest * 1.05), xlim=(0, axes.get_xlim()[1] * 1.03))


def _reference_band(run: Series) -> tuple[float, ...] | None:
    size = number(run.log.value("global_batch_size"))
    points = sorted(run.references.points, key=lambda point: point.global_batch_size) if run.references else []
    if not (points and size and size <= points[-1].global_batch_size):
        return None
    sizes = [point.global_batch_size for point in points]
    return tuple(
        float(np.interp(size, sizes, [end(point.samples_to_converge) for point in points])) for end in (min, max)
    )


def _by_step(axes: Axes, runs: Sequence[Series], name: str) -> None:
    for run in runs:
        if points := run.by_step(name):
            axes.plot(list(points), list(points.values()), ".-", color=run.colour, markersize=4, alpha=0.8)
    _count_steps(axes)


def _several(axes: Axes, runs: Sequence[Series], labels: dict[str, str]) -> None:
    """Several runs have only the first figure that they log, each in its own colour."""
    if len(runs) > 1:
        name, label = next((one for one in labels.items() if any(run.by_step(one[0]) for run in runs)), ("", ""))
        _by_step(axes, runs, name)
        axes.set_ylabel(label)
        return
    for name, label in labels.items():
        if points := runs[0].by_step(name):
            axes.plot(list(points), list(points.values()), ".-", label=label)
    _count_steps(axes)


def _count_steps(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lowest = axes.dataLim.ymin if axes.has_data() else 0  # a reward of the user's may be negative
    axes.set(xlabel="step", ylim=(min(0, lowest * 1.05), max(0, axes.get_ylim()[1] * 1.05)))


def _phases(axes: Axes, runs: Sequence[Series]) -> None:
    minutes = np.array([[sum(run.by_step(f"{phase}_seconds").values()) / 60 for phase in PHASES] for run in runs])
    # Separate workers generate beside the trainer, whose own time holds only its wait for them.
    minutes[minutes[:, PHASES.index("waiting")] > 0, : PHASES.index("waiting")] = 0
    numbers = np.arange(1, len(runs) + 1)
    for index, (phase, ends) in enumerate(zip(PHASES, minutes.cumsum(1).T, strict=True)):
        if (widths := minutes[:, index]).sum() > 0.002 * minutes.sum():
            axes.barh(numbers, widths, 0.7, ends - widths, color=f"C{index}", label=phase.replace("_", " "))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="minutes", ylabel="run", ylim=(len(runs) + 0.7, 0.3))
