"""The order of a log's events, and whether their times leave room for the work that the log reports."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import Rules
from reasoning_grpo.runtime.output.log import Event, Log, number
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.metric_rules import PHASES

EVALUATION = ("block_stop", "eval_start", "eval_accuracy", "eval_stop")
OF_A_STEP = ("block_start", "weights_update", *EVALUATION, "tracked_stats")
UP_TO_THE_UPDATE = ("generation", "verification", "selection", "training")


def clock_findings(log: Log, config: Config, rules: Rules) -> Iterator[Finding]:
    start, stop = log.first("run_start"), log.first("run_stop")
    is_backdated = rules.stops_at_update and log.succeeded
    for earlier, later in pairwise(event for event in log.events if not (is_backdated and event is stop)):
        if not later.time_ms >= earlier.time_ms:
            yield Finding("time-order", f"{later.key} is dated before the event above it.", later.line)
    for event in log.events:
        timed = event.key in ("train_samples", "eval_samples", *OF_A_STEP)
        if timed and ((start and event.line < start.line) or (stop and event.line > stop.line)):
            yield Finding("clock", f"{event.key} lies outside run_start and run_stop.", event.line)
    yield from _sequence(log, config, rules)
    if start:
        yield from _durations(log, config, start)
    updates = log.all("weights_update")
    if is_backdated and stop and not (updates and stop.time_ms == updates[-1].time_ms):
        yield Finding("clock", "run_stop does not have the time of the passing weights' last update.", stop.line)


def has_room(wall_ms: float, seconds: float) -> bool:
    """The slack allows for a wall clock that is being corrected."""
    return wall_ms / 1000 >= 0.999 * seconds - 0.05


def _sequence(log: Log, config: Config, rules: Rules) -> Iterator[Finding]:
    """A fault may break off the step after the last whole one."""
    steps = log.all("tracked_stats")
    evaluated = [event.metadata.get("step") for event in log.all("eval_accuracy")]
    first = int(number(log.value("resumed_from_step")) or 0) + 1
    due = []
    for step in range(first, first + len(steps)):
        if step == first or step - 1 in evaluated:
            due.append(("block_start", step - 1))
        if rules.stops_at_update:
            due.append(("weights_update", step))
        if step in evaluated:
            due += [(key, step) for key in EVALUATION]
        due.append(("tracked_stats", step))
    events = [event for event in log.events if event.key in OF_A_STEP]
    for event, (key, step) in zip(events, due, strict=False):
        position = event.metadata.get("step"), event.metadata.get("samples_count")
        if (event.key, position) != (key, (step, step * config.samples_per_step)):
            yield Finding("sequence", f"{key} of step {step} was due here.", event.line)
            return
    if log.succeeded and len(events) > len(due):
        yield Finding("sequence", f"{events[len(due)].key} follows the last step.", events[len(due)].line)


def _durations(log: Log, config: Config, began: Event) -> Iterator[Finding]:
    """Separate workers' phases overlap the trainer's."""
    overlapping = UP_TO_THE_UPDATE[:-1] if config.system.rollout_ranks else ()

    def seconds(step: Event, phases: tuple[str, ...]) -> float:
        figures = step.value if isinstance(step.value, dict) else {}  # a missing one is a finding of its own
        return sum(number(figures.get(f"{phase}_seconds")) or 0 for phase in phases if phase not in overlapping)

    for step, update in zip_longest(log.all("tracked_stats"), log.all("weights_update")):
        if step is None:
            return
        spans = [(step, max(seconds(step, ("step",)), seconds(step, PHASES)))]
        if update:
            spans.append((update, seconds(step, UP_TO_THE_UPDATE)))
        for end, work in spans:
            if not has_room(span := end.time_ms - began.time_ms, work):
                message = f"{end.key} comes {span / 1000:.1f} s into its step, after {work:.1f} s of work."
                yield Finding("clock", message, end.line)
                return
        began = step
