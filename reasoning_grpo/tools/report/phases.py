"""Divide a run's time among its phases, so that they add up to the time on its clock."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from reasoning_grpo.activity import PHASES, ROLLOUT_PHASES
from reasoning_grpo.output.log import Event, Log, number

# In the order of a stacked bar, with the wait for disaggregated rollouts in their place.
STACKED_PHASES = list[str](dict.fromkeys([*ROLLOUT_PHASES, "waiting", *PHASES]))
AFTER_THE_UPDATE = ("evaluation", "weight_sync", "waiting")  # latest first
OTHER = "other"  # loading the problems, writing records and saving checkpoints
# The official GRPO reference's names for our metrics.
OFFICIAL_NAMES = {
    "exposed_generation_time": "waiting_seconds",
    "policy_training_time": "training_seconds",
    "weight_sync_time": "weight_sync_seconds",
    "validation_time": "evaluation_seconds",
}


class PhaseTimes(NamedTuple):
    on_clock: dict[str, float]  # seconds by phase
    off_clock: float  # the last evaluation with its weight sync, and the initial one

    @property
    def total(self) -> float:
        return sum(self.on_clock.values())


def metric(step: Event, name: str) -> float | None:
    stats = step.value if isinstance(step.value, dict) else {}
    return next((number(stats[key]) for key in stats if OFFICIAL_NAMES.get(key, key) == name), None)


def exposed(seconds: dict[str, float]) -> dict[str, float]:
    """Count disaggregated rollouts, which overlap training, only as the trainer's wait for them."""
    return seconds | dict.fromkeys(ROLLOUT_PHASES, 0) if seconds["waiting"] else seconds


def phase_times(log: Log) -> PhaseTimes:
    on_clock, off_clock, stop = defaultdict[str, float](float), _initial_evaluation_seconds(log), log.first("run_stop")
    for step in log.all("tracked_stats"):
        seconds = exposed({phase: max(metric(step, f"{phase}_seconds") or 0, 0) for phase in STACKED_PHASES})
        past_the_stop = max(step.time_ms - stop.time_ms, 0) / 1000 if stop else 0
        for phase in AFTER_THE_UPDATE:
            late = min(seconds[phase], past_the_stop)
            seconds[phase] -= late
            past_the_stop -= late
            off_clock += late
        for phase, value in seconds.items():
            on_clock[phase] += value
    measured = sum(on_clock.values())
    total = log.seconds or measured
    if measured > total:  # by the rounding of timestamps, or in another benchmark's log whose phases overlap
        return PhaseTimes({phase: value * total / measured for phase, value in on_clock.items()}, off_clock)
    return PhaseTimes({**on_clock, OTHER: total - measured} if measured else {}, off_clock)


def mean_phase_times(logs: Sequence[Log]) -> PhaseTimes:
    runs = list(map(phase_times, logs))
    means = {phase: fmean(run.on_clock.get(phase, 0) for run in runs) for phase in (*STACKED_PHASES, OTHER)}
    return PhaseTimes(means, fmean(run.off_clock for run in runs))


def stacked_bars(axes: Axes, rows: Sequence[Mapping[str, float]]) -> np.ndarray:
    """Plot each row's time by phase as one bar, and return where the bars end."""
    ends, total = np.zeros(len(rows)), sum(sum(row.values()) for row in rows)
    for index, phase in enumerate([*STACKED_PHASES, OTHER]):
        widths = np.array([row.get(phase, 0) for row in rows])
        if widths.sum() > 0.002 * total:
            axes.barh(range(len(rows)), widths, 0.7, ends, color=f"C{index}", label=phase.replace("_", " "))
        ends = ends + widths
    return ends


def _initial_evaluation_seconds(log: Log) -> float:
    if not (event := log.first("initial_accuracy")):
        return 0
    began_ms = max((earlier.time_ms for earlier in log.events if earlier.line < event.line), default=event.time_ms)
    return max(event.time_ms - began_ms, 0) / 1000
