"""Check each step of a log: its metrics, the order of its events, and whether their times fit the reported work."""

import math
from collections.abc import Iterator
from itertools import pairwise, zip_longest

from reasoning_grpo.activity import PHASES, ROLLOUT_PHASES
from reasoning_grpo.config import Config
from reasoning_grpo.output.log import Event, Log, number
from reasoning_grpo.output.metrics import speed_metrics
from reasoning_grpo.tools.findings import Finding

EVALUATION_EVENTS = ("block_stop", "eval_start", "eval_accuracy", "eval_stop")
STEP_EVENTS = ("block_start", "weights_update", *EVALUATION_EVENTS, "tracked_stats")
PHASES_UNTIL_UPDATE = (*ROLLOUT_PHASES, "training")


def metric_findings(log: Log, config: Config) -> Iterator[Finding]:
    """Require every metric of the run's rules in each step, and recompute those that follow from others."""
    for event in log.all("tracked_stats"):
        metrics = event.value if isinstance(event.value, dict) else {}
        if missing := [name for name in log.rules.metrics if not _is_usable(name, metrics.get(name))]:
            yield Finding("figures", f"This step has no usable number for {', '.join(missing)}.", event.line)
            return
        for name, expected in _derived_metrics(log, event, config).items():
            if not (_is_usable(name, metrics.get(name)) and math.isclose(metrics[name], expected)):
                message = f"{name} is {metrics.get(name)!r}, but the config and the other metrics give {expected!r}."
                yield Finding("figures", message, event.line)
                return


def _is_usable(name: str, value: object) -> bool:
    lowest = 0 if name.endswith("_seconds") else -1e30
    return isinstance(value, int | float) and not isinstance(value, bool) and lowest <= value < 1e30


def _derived_metrics(log: Log, event: Event, config: Config) -> dict[str, float]:
    step, derived = event.metadata.get("step"), {}
    if type(step) is int and 0 < step < 2**63:
        derived["learning_rate"] = config.optimizer.rate_at(step)
    if log.rules.logs_speed:
        logged = {name: value for name, value in event.value.items() if _is_usable(name, value)}
        try:
            derived |= speed_metrics(logged, config.system)
        except ZeroDivisionError:
            derived["tokens_per_second_per_device"] = math.inf
    return derived


def clock_findings(log: Log, config: Config) -> Iterator[Finding]:
    start, stop = log.first("run_start"), log.first("run_stop")
    is_backdated = log.rules.stops_at_update and log.ended_as_planned
    for earlier, later in pairwise(event for event in log.events if not (is_backdated and event is stop)):
        if not later.time_ms >= earlier.time_ms:
            yield Finding("time-order", f"{later.key} is dated before the event above it.", later.line)
    for event in log.events:
        timed = event.key in ("train_samples", "eval_samples", *STEP_EVENTS)
        if timed and ((start and event.line < start.line) or (stop and event.line > stop.line)):
            yield Finding("clock", f"{event.key} lies outside run_start and run_stop.", event.line)
    yield from _sequence(log, config)
    if start:
        yield from _durations(log, config, start)
    updates = log.all("weights_update")
    if is_backdated and stop and not (updates and stop.time_ms == updates[-1].time_ms):
        yield Finding("clock", "run_stop does not have the time of the passing weights' last update.", stop.line)


def has_room(wall_ms: float, seconds: float) -> bool:
    """Test whether `seconds` of work fit into `wall_ms`, with slack for a wall clock that is being corrected."""
    return wall_ms / 1000 >= 0.999 * seconds - 0.05


def _sequence(log: Log, config: Config) -> Iterator[Finding]:
    """Require each step's events in order. A failed run may end with an incomplete step."""
    steps = log.all("tracked_stats")
    evaluated = [event.metadata.get("step") for event in log.all("eval_accuracy")]
    first = int(number(log.value("resumed_from_step")) or 0) + 1
    expected = []
    for step in range(first, first + len(steps)):
        if step == first or step - 1 in evaluated:
            expected.append(("block_start", step - 1))
        if log.rules.stops_at_update:
            expected.append(("weights_update", step))
        if step in evaluated:
            expected += [(key, step) for key in EVALUATION_EVENTS]
        expected.append(("tracked_stats", step))
    events = [event for event in log.events if event.key in STEP_EVENTS]
    for event, (key, step) in zip(events, expected, strict=False):
        position = event.metadata.get("step"), event.metadata.get("samples_count")
        if (event.key, position) != (key, (step, step * config.samples_per_step)):
            yield Finding("sequence", f"Expected {key} of step {step} here.", event.line)
            return
    if log.ended_as_planned and len(events) > len(expected):
        yield Finding("sequence", f"{events[len(expected)].key} follows the last step.", events[len(expected)].line)


def _durations(log: Log, config: Config, began: Event) -> Iterator[Finding]:
    """Require the time between events to cover the phase times that each step reports."""
    overlapping = ROLLOUT_PHASES if config.system.rollout_ranks else ()  # disaggregated rollouts overlap training

    def seconds(step: Event, phases: tuple[str, ...]) -> float:
        metrics = step.value if isinstance(step.value, dict) else {}  # metric_findings reports a missing one
        return sum(number(metrics.get(f"{phase}_seconds")) or 0 for phase in phases if phase not in overlapping)

    for step, update in zip_longest(log.all("tracked_stats"), log.all("weights_update")):
        if step is None:
            return
        spans = [(step, max(seconds(step, ("step",)), seconds(step, PHASES)))]
        if update:
            spans.append((update, seconds(step, PHASES_UNTIL_UPDATE)))
        for end, work in spans:
            if not has_room(span := end.time_ms - began.time_ms, work):
                message = f"{end.key} comes {span / 1000:.1f} s into its step, after {work:.1f} s of work."
                yield Finding("clock", message, end.line)
                return
        began = step
