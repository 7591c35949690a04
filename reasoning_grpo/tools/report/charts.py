"""Draw the charts of the page about runs."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from reasoning_grpo.activity import PHASES, ROLLOUT_PHASES
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.report.drawing import Chart, Draw, draw_all
from reasoning_grpo.tools.review.scoring.references import References

# In the order of a stacked bar, with the wait for disaggregated rollouts in their place.
STACKED_PHASES = list(dict.fromkeys([*ROLLOUT_PHASES, "waiting", *PHASES]))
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
# The official GRPO reference's names for our metrics.
OFFICIAL_NAMES = {
    "exposed_generation_time": "waiting_seconds",
    "policy_training_time": "training_seconds",
    "weight_sync_time": "weight_sync_seconds",
    "validation_time": "evaluation_seconds",
}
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
    label: str
    colour: str
    references: References | None

    def by_step(self, name: str) -> dict[float, float]:
        """Return a metric's value in each step, or nothing if it is zero throughout."""
        points = {}
        for event in self.log.all("tracked_stats"):
            stats = event.value if isinstance(event.value, dict) else {}
            value = next((number(stats[key]) for key in stats if OFFICIAL_NAMES.get(key, key) == name), None)
            if value is not None and (step := number(event.metadata.get("step"))) is not None:
                points[step] = value
        return points if any(abs(value) > ROUNDING_ERROR for value in points.values()) else {}


def draw_charts(runs: Sequence[Series], targets: Sequence[float]) -> tuple[list[Chart], list[Chart]]:
    """Draw the main charts and the others, where the logs hold values that are not all zero."""
    main: dict[str, Draw] = {
        "Accuracy against time": lambda axes: _accuracy(axes, runs, targets, "minutes"),
        "Mean reward": lambda axes: _by_step(axes, runs, "reward"),
        "Completion length (tokens)": lambda axes: _metric_group(axes, runs, LENGTHS),
        "Turns per episode": lambda axes: _by_step(axes, runs, "turns"),
        "Loss": lambda axes: _by_step(axes, runs, "loss"),
        "Gradient norm": lambda axes: _by_step(axes, runs, "grad_norm"),
        "Time by phase": lambda axes: _phases(axes, runs),
    }
    others: dict[str, Draw] = {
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
    return draw_all(main), draw_all(others)


def _accuracy(axes: Axes, runs: Sequence[Series], targets: Sequence[float], against: str) -> None:
    def curve(run: Series) -> Curve:
        return {point.samples: (getattr(point, against), point.accuracy) for point in run.log.curve()}

    _draw_curves(axes, runs, curve, marker="o", clip_on=False)
    if not axes.has_data() or axes.dataLim.ymax == 0:
        axes.clear()
        return
    for target in targets:
        axes.axhline(target, color="#333333", linestyle="--", linewidth=1, label=f"target {target:g}")
    if against == "samples":
        bands = {band: run.colour for run in reversed(runs) if (band := _reference_band(run))}
        for index, (band, colour) in enumerate(bands.items()):
            label = None if index else "RCP band: range of the reference runs"
            axes.axvspan(*band, facecolor=colour, edgecolor=colour, alpha=0.15, linewidth=2, label=label)
    highest = axes.dataLim.ymax  # above 1 where the metric is a loss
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
    _draw_curves(axes, runs, lambda run: {step: (step, value) for step, value in run.by_step(name).items()}, marker=".")
    _count_steps(axes)


def _draw_curves(
    axes: Axes, runs: Sequence[Series], curve_of: Callable[[Series], Curve], marker: str, clip_on: bool = True
) -> None:
    """Draw each run. Where variants are compared, draw each one's mean with the range of its runs as a band."""
    variants: dict[tuple[str, str], list[Curve]] = {}
    for run in runs:
        if curve := curve_of(run):
            variants.setdefault((run.label, run.colour), []).append(curve)
    is_comparison = len({run.label for run in runs}) > 1
    for (label, colour), curves in variants.items():
        band = mean_and_range(curves) if is_comparison and len(curves) > 1 else None
        style: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 4, "clip_on": clip_on}
        of_runs: dict[str, Any] = style | (FAINT if band else {"alpha": 0.8})
        for curve in curves:
            axes.plot(*zip(*curve.values(), strict=True), **of_runs)
        if band:
            name, _, settings = label.partition("; ")
            legend = textwrap.fill(f"mean of {len(curves)}: {settings or name}", width=60, max_lines=3)
            axes.plot(band.x, band.mean, label=legend, **style)
            # The edge keeps a band of one point visible.
            axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.2, linewidth=2)


def mean_and_range(curves: Sequence[Curve]) -> Band | None:
    """Summarize the points that all runs have. A run ends at the target, so later means would be of the slow ones."""
    if not (shared := [position for position in curves[0] if all(position in curve for curve in curves)]):
        return None
    x, y = np.array([[curve[position] for position in shared] for curve in curves]).transpose(2, 0, 1)
    return Band(x.mean(0), y.mean(0), y.min(0), y.max(0))


def _metric_group(axes: Axes, runs: Sequence[Series], labels: dict[str, str]) -> None:
    """Draw all these metrics for a single run. For several runs, draw only the first metric that they log."""
    if len(runs) > 1:
        name = next((name for name in labels if any(run.by_step(name) for run in runs)), "")
        _by_step(axes, runs, name)
        axes.set_ylabel(labels.get(name, ""))
        return
    for name, label in labels.items():
        if points := runs[0].by_step(name):
            axes.plot(list(points), list(points.values()), ".-", label=label)
    _count_steps(axes)


def _count_steps(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lowest = axes.dataLim.ymin if axes.has_data() else 0  # a custom reward may be negative
    axes.set(xlabel="step", ylim=(min(0, lowest * 1.05), max(0, axes.get_ylim()[1] * 1.05)))


def _phases(axes: Axes, runs: Sequence[Series]) -> None:
    minutes = np.array(
        [[sum(run.by_step(f"{phase}_seconds").values()) / 60 for phase in STACKED_PHASES] for run in runs]
    )
    # Disaggregated rollouts overlap training, so only the trainer's wait for them counts.
    minutes[minutes[:, STACKED_PHASES.index("waiting")] > 0, : STACKED_PHASES.index("waiting")] = 0
    numbers = np.arange(1, len(runs) + 1)
    for index, (phase, ends) in enumerate(zip(STACKED_PHASES, minutes.cumsum(1).T, strict=True)):
        if (widths := minutes[:, index]).sum() > 0.002 * minutes.sum():
            axes.barh(numbers, widths, 0.7, ends - widths, color=f"C{index}", label=phase.replace("_", " "))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="minutes", ylabel="run", ylim=(len(runs) + 0.7, 0.3))
