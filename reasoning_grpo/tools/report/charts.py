"""Plot the charts of the page about runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.report.phases import metric, phase_times, stacked_bars
from reasoning_grpo.tools.report.rendering import Plot
from reasoning_grpo.tools.review.scoring.references import References

ROUNDING_ERROR = 1e-7
GROUPS = {"groups_kept": "kept", "groups_dropped": "dropped", "groups_rescued": "rescued"}
DIVERGENCES = {"kl": "to the reference policy", "sampling_kl": "engine to trainer"}
MASKS = {
    "importance_mask_fraction": "importance mask",
    "truncation_mask_fraction": "truncation mask",
    "kl_cap_fraction": "KL cap",
}
LENGTHS = {
    "completion_length": "mean",
    "length_median": "median",
    "length_p90": "p90",
    "length_p99": "p99",
    "length_max": "max",
}
THROUGHPUTS = {
    "tokens_per_second_per_device": "whole step",
    "generation_tokens_per_second_per_device": "generation",
    "training_tokens_per_second_per_device": "training",
}
UTILIZATION = {
    "training_mfu": "MFU",
    "training_mfu_of_peak": "MFU of stated peak",
    "engine_idle": "engines idle",
    "trainer_idle": "trainers idle",
}
# The labels of the vertical axes. A group of metrics has that of its first.
UNITS = {
    "reward": "reward per completion",
    "completion_length": "tokens",
    "grad_norm": "L2 norm",
    "groups_kept": "groups",
    "entropy": "nats per token",
    "kl": "nats per token",
    "clip_fraction": "share of tokens",
    "importance_mask_fraction": "share",
    "tokens_per_second_per_device": "tokens/s per device",
    "training_mfu": "share",
    "slot_use": "share of slots",
    "straggler_seconds": "seconds",
    "peak_memory_gib": "GiB",
}
MAX_NAMED_RUNS = 10  # the colours repeat after so many
FAINT: dict[str, Any] = {"alpha": 0.25, "linewidth": 0.6, "markersize": 1.5}  # for the runs behind a mean
Curve = dict[float, tuple[float, float]]  # (x, y) by step or by sample count


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Series:
    """The curves of one run. The runs of a set share a colour."""

    log: Log
    label: str  # of its set
    colour: str
    references: References | None
    name: str = "run 0"

    def by_step(self, name: str) -> dict[float, float]:
        """Return a metric's value in each step, or nothing if it is zero throughout."""
        points = {}
        for event in self.log.all("tracked_stats"):
            value = metric(event, name)
            if value is not None and (step := number(event.metadata.get("step"))) is not None:
                points[step] = value
        return points if any(abs(value) > ROUNDING_ERROR for value in points.values()) else {}


def charts_of(runs: Sequence[Series], targets: Sequence[float]) -> tuple[dict[str, Plot], dict[str, Plot]]:
    """Return the main charts and the others, by title. One whose values are all zero plots nothing."""
    main: dict[str, Plot] = {
        "Accuracy against time": lambda axes: _accuracy(axes, runs, targets, "minutes"),
        "Mean reward": lambda axes: _by_step(axes, runs, "reward"),
        "Completion length (tokens)": lambda axes: _metric_group(axes, runs, LENGTHS),
        "Turns per episode": lambda axes: _by_step(axes, runs, "turns"),
        "Loss": lambda axes: _by_step(axes, runs, "loss"),
        "Gradient norm": lambda axes: _by_step(axes, runs, "grad_norm"),
        "Time by phase": lambda axes: _phases(axes, runs),
    }
    others: dict[str, Plot] = {
        "Accuracy against samples": lambda axes: _accuracy(axes, runs, targets, "samples"),
        "Groups after selection": lambda axes: _metric_group(axes, runs, GROUPS),
        "Entropy (nats per token)": lambda axes: _by_step(axes, runs, "entropy"),
        "KL divergence (nats per token)": lambda axes: _metric_group(axes, runs, DIVERGENCES),
        "Clip fraction": lambda axes: _by_step(axes, runs, "clip_fraction"),
        "Masked and capped shares": lambda axes: _metric_group(axes, runs, MASKS),
        "Throughput (tokens/s per device)": lambda axes: _metric_group(axes, runs, THROUGHPUTS),
        "Training MFU and idle fraction": lambda axes: _metric_group(axes, runs, UTILIZATION),
        "Decoding slot utilization": lambda axes: _by_step(axes, runs, "slot_use"),
        "Straggler wait (s)": lambda axes: _by_step(axes, runs, "straggler_seconds"),
        "Peak memory per rank (GiB)": lambda axes: _by_step(axes, runs, "peak_memory_gib"),
    }
    if len({run.label for run in runs}) > 1:  # variants are compared at equal samples
        main = {"Accuracy against samples": others.pop("Accuracy against samples")} | main
    return main, others


def _accuracy(axes: Axes, runs: Sequence[Series], targets: Sequence[float], against: str) -> None:
    def curve(run: Series) -> Curve:
        start: Curve = {} if run.log.initial_accuracy is None else {0: (0, run.log.initial_accuracy)}
        return start | {point.samples: (getattr(point, against), point.accuracy) for point in run.log.curve()}

    _plot_curves(axes, runs, curve, marker="o", clip_on=False)
    if not axes.has_data() or axes.dataLim.ymax == 0:
        axes.clear()
        return
    _estimated_starts(axes, runs, curve)
    for target in targets:
        axes.axhline(target, color="#333333", linestyle="--", linewidth=1, label=f"target {target:g}")
    if against == "samples":
        bands = {band: run.colour for run in reversed(runs) if (band := _reference_band(run))}
        for index, (band, colour) in enumerate(bands.items()):
            label = None if index else "RCP band: range of the reference runs"
            axes.axvspan(*band, facecolor=colour, edgecolor=colour, alpha=0.15, linewidth=2, label=label)
    highest = axes.dataLim.ymax  # above 1 where the metric is a loss
    axes.set(xlabel=against, ylabel="accuracy" if highest <= 1 else "evaluation metric")
    axes.set(ylim=(0, 1 if highest <= 1 else highest * 1.05), xlim=(0, axes.get_xlim()[1] * 1.03))


def _estimated_starts(axes: Axes, runs: Sequence[Series], curve_of: Callable[[Series], Curve]) -> None:
    """Without an initial evaluation, start at step 1's reward: the initial model's accuracy on training problems."""
    label: str | None = "start: reward of step 1"
    for run in runs:
        log, curve = run.log, curve_of(run)
        if (
            log.is_ours
            and curve
            and 0 not in curve
            and not (run.by_step("eval_reward") or log.value("resumed_from_step"))
        ):
            (x, y), start = curve[min(curve)], run.by_step("reward").get(1, 0)
            style: dict[str, Any] = {"color": run.colour, "fillstyle": "none", "alpha": 0.6, "clip_on": False}
            axes.plot([0, x], [start, y], "o:", markevery=[0], label=label, **style)
            label = None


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
    _plot_curves(axes, runs, lambda run: {step: (step, value) for step, value in run.by_step(name).items()}, marker=".")
    axes.set_ylabel(UNITS.get(name, name))
    _count_steps(axes)


def _plot_curves(
    axes: Axes, runs: Sequence[Series], curve_of: Callable[[Series], Curve], marker: str, clip_on: bool = True
) -> None:
    """Plot each run. Where variants are compared, plot each one's mean with the range of its runs as a band."""
    variants: dict[tuple[str, str], list[Curve]] = {}
    is_comparison = len({run.label for run in runs}) > 1
    for run in runs:
        if curve := curve_of(run):
            variants.setdefault((run.label if is_comparison else run.name, run.colour), []).append(curve)
    for (label, colour), curves in variants.items():
        band = mean_and_range(curves) if is_comparison and len(curves) > 1 else None
        style: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 4, "clip_on": clip_on}
        of_runs: dict[str, Any] = style | (FAINT if band else {"alpha": 0.8})
        for position, curve in enumerate(curves):
            is_named = not band and position == 0 and len(variants) <= MAX_NAMED_RUNS
            axes.plot(*zip(*curve.values(), strict=True), label=f" {label[-60:]}" if is_named else None, **of_runs)
        if band:
            axes.plot(band.x, band.mean, label=f"mean of {len(curves)}: {label[-48:]}", **style)
            # The edge keeps a band of one point visible.
            axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.2, linewidth=2)


def mean_and_range(curves: Sequence[Curve]) -> Band | None:
    """Summarize the points that all runs have. A run ends at the target, so later means would be of the slow ones."""
    if not (shared := [position for position in curves[0] if all(position in curve for curve in curves)]):
        return None
    x, y = np.array([[curve[position] for position in shared] for curve in curves]).transpose(2, 0, 1)
    return Band(x.mean(0), y.mean(0), y.min(0), y.max(0))


def _metric_group(axes: Axes, runs: Sequence[Series], labels: dict[str, str]) -> None:
    """Plot all these metrics for a single run. For several runs, plot only the first metric that they log."""
    unit = UNITS[next(iter(labels))]
    if len(runs) > 1:
        name = next((name for name in labels if any(run.by_step(name) for run in runs)), "")
        _by_step(axes, runs, name)
        axes.set_ylabel(f"{unit} ({labels.get(name)})")
        return
    for name, label in labels.items():
        if points := runs[0].by_step(name):
            axes.plot(list(points), list(points.values()), ".-", label=label)
    axes.set_ylabel(unit)
    _count_steps(axes)


def _count_steps(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lowest = axes.dataLim.ymin if axes.has_data() else 0  # a custom reward may be negative
    axes.set(xlabel="step", ylim=(min(0, lowest * 1.05), max(0, axes.get_ylim()[1] * 1.05)))


def _phases(axes: Axes, runs: Sequence[Series]) -> None:
    times, rows = [phase_times(run.log) for run in runs], range(len(runs))
    if not any(run.total for run in times):
        return
    ends = stacked_bars(axes, [{phase: seconds / 60 for phase, seconds in run.on_clock.items()} for run in times])
    off_clock = [run.off_clock / 60 for run in times]
    style: dict[str, Any] = {"fill": False, "hatch": "///", "edgecolor": "#999999", "linewidth": 0}
    bars = axes.barh(rows, off_clock, 0.7, ends, label="off the clock" if any(off_clock) else None, **style)
    if len(runs) <= 2 * MAX_NAMED_RUNS:
        axes.bar_label(bars, [f"{minutes:.2f}" for minutes in ends], padding=3)
    every = -(-len(runs) // (2 * MAX_NAMED_RUNS))
    axes.set_yticks(rows[::every], [run.name[-24:] for run in runs[::every]])
    axes.set(xlabel="minutes (the figure is the time on the clock)", ylim=(len(runs) - 0.3, -0.7))
    axes.set_xlim(0, 1.15 * max(ends + off_clock))
