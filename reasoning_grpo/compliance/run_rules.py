"""The rules that follow from a run's own config. docs/rules.md states each in words."""

from collections.abc import Iterator
from itertools import pairwise

from reasoning_grpo import run_folder
from reasoning_grpo.compliance.findings import Finding
from reasoning_grpo.compliance.log import Log
from reasoning_grpo.config import Config, closed_division_violations
from reasoning_grpo.config.loading import build_config
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.verifier import CONTRACT_VERSION


def run_findings(log: Log) -> Iterator[Finding]:
    yield from _clock(log)
    if (version := log.value("run_format_version")) != run_folder.FORMAT_VERSION:
        yield Finding("format", f"run_format_version is {version!r}; this release checks {run_folder.FORMAT_VERSION}.")
        return
    logged = {name: log.all(key.log_name) for name, key in KEYS.items()}
    for name, events in logged.items():
        if len(events) > 1 or (not events and KEYS[name].kind != "free"):
            yield Finding(
                "config", f"{name} is logged {len(events)} times, not once.", events[-1].line if events else None
            )
    try:
        config = build_config({name: events[0].value for name, events in logged.items() if events})
    except BadInput as error:
        yield from (Finding("config", line) for line in str(error).splitlines())
        return

    yield from _expect(log, "global_batch_size", config.samples_per_step, "batch-size")
    if config.division == "closed":
        for name, message in closed_division_violations(config).items():
            yield Finding("closed-division", message, logged[name][0].line if logged[name] else None)
        yield from _expect(log, "verifier_version", CONTRACT_VERSION, "verifier")
        for split, pin in (("train", config.data.train_sha256), ("eval", config.data.eval_sha256)):
            if pin:
                yield from _expect(log, f"{split}_data_sha256", pin, "data")
    yield from _evaluations(log, config)
    if config.eval.provisional:
        yield Finding("provisional", "The target is provisional: no reference runs back it yet.", is_failure=False)


def _expect(log: Log, key: str, expected: object, rule: str) -> Iterator[Finding]:
    for event in log.all(key):
        if event.value != expected:
            yield Finding(rule, f"{key} is {event.value!r}, not {expected!r}.", event.line)


def _clock(log: Log) -> Iterator[Finding]:
    for earlier, later in pairwise(log.events):
        if not later.time_ms >= earlier.time_ms:
            yield Finding("time-order", f"{later.key} is dated before the event above it.", later.line)
    start, stop = log.first("run_start"), log.first("run_stop")
    for event in log.events:
        timed = event.key in ("train_samples", "eval_samples", "eval_accuracy", "tracked_stats")
        if timed and ((start and event.line < start.line) or (stop and event.line > stop.line)):
            yield Finding("clock", f"{event.key} lies outside run_start and run_stop.", event.line)
    for event in log.all("cache_clear"):
        if event.value is not True:
            message = "The caches were not flushed. A submission needs CLEAR_CACHES=1, as root."
            yield Finding("cache", message, event.line, is_failure=False)


def _evaluations(log: Log, config: Config) -> Iterator[Finding]:
    step, reached = 0, None
    for event in log.all("eval_accuracy"):
        finished, samples = step == config.max_steps, event.metadata.get("samples_count")
        step = min(config.next_evaluation(after=step), config.max_steps)
        if finished or samples != step * config.samples_per_step:
            due = "never" if finished else f"at {step * config.samples_per_step} samples"
            yield Finding("schedule", f"An evaluation at {samples!r} samples; the next was due {due}.", event.line)
            return
        if type(event.value) not in (int, float) or not 0 <= event.value <= 1:
            yield Finding("accuracy", f"eval_accuracy is {event.value!r}, not a number from 0 to 1.", event.line)
            return
        if reached:
            yield Finding("stop", f"The run went on after it reached the target in line {reached.line}.", event.line)
        elif event.value >= config.eval.target:
            reached = event
            if config.division == "closed" and not config.evaluation_scheduled(step):
                message = "The target was reached only in the unscheduled evaluation at max_steps. Raise max_steps."
                yield Finding("schedule", message, event.line)

    if stop := log.first("run_stop"):
        if not log.succeeded:
            yield Finding(
                "status", f"The run's status is {stop.metadata.get('status')!r}: it has no time to target.", stop.line
            )
        elif not reached:
            yield Finding("status", f"success is claimed, but no evaluation reached {config.eval.target:g}.", stop.line)
