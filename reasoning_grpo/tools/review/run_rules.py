"""The rules that follow from a run's own config. docs/rules.md states each in words."""

import math
from collections.abc import Iterator

import yaml

from reasoning_grpo.config import Config, closed_division_violations, definitions
from reasoning_grpo.config.closed import range_violations
from reasoning_grpo.config.definitions import BENCHMARKS_VARIABLE, definition_sha256
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import KEYS, UNLOGGED
from reasoning_grpo.errors import InvalidConfig
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import Finding, expect
from reasoning_grpo.tools.review.clock_rules import clock_findings
from reasoning_grpo.tools.review.metric_rules import figure_findings
from reasoning_grpo.tools.review.platform_rules import platform_findings

PROBLEM_COUNTS = definitions.CONFIGS / "problem_counts.yaml"


def logged_config(log: Log) -> Config:
    return definitions.build_config(
        {name: log.value(key.log_name) for name, key in KEYS.items() if log.first(key.log_name)}
    )


def has_strict_rules(log: Log) -> bool:
    return log.is_ours and RULES.get(log.rules_version or 0, RULES[RULES_VERSION]).is_strict


def status_findings(log: Log) -> Iterator[Finding]:
    """MLPerf's common rules accept an aborted run."""
    if (stop := log.first("run_stop")) and not log.succeeded:
        message = f"The run's status is {stop.metadata.get('status')!r}: it has no time to target."
        yield Finding("missed", message, stop.line)


def run_findings(log: Log) -> Iterator[Finding]:
    for event in log.all("cache_clear"):
        if event.value is not True:
            message = "The caches were not flushed. A submission needs CLEAR_CACHES=1, as root."
            yield Finding("cache", message, event.line, status="warning")
    version = log.rules_version or 0
    if version not in RULES or log.value("run_format_version") != RULES[version].run_format:
        given = " and ".join(f"{key} is {log.value(key)!r}" for key in ("rules_version", "run_format_version"))
        message = f"{given}; this release checks the rules up to version {RULES_VERSION}."
        yield Finding("format", message, log.line("run_format_version"))
        return
    if version < RULES_VERSION:
        message = f"The run is judged by rules version {version}, which it ran under, and not ranked with later runs."
        yield Finding("earlier-rules", message, status="warning")
    for name, key in KEYS.items():
        events = log.all(key.log_name)
        if len(events) > 1 or (not events and name not in UNLOGGED and key.since <= version):
            line = events[-1].line if events else None
            yield Finding("config", f"{name} is logged {len(events)} times, not once.", line)
        elif events and key.since > version:
            yield Finding("config", f"{name} did not exist under rules version {version}.", events[0].line)
    try:
        config = logged_config(log)
    except InvalidConfig as error:
        for fault in error.faults:
            culprit = KEYS.get(fault.key or "")
            yield Finding("config", str(fault), log.line(culprit.log_name) if culprit else None)
        return

    if config.rollout.max_lag > (most := RULES[version].max_lag):
        message = f"rollout.max_lag is {config.rollout.max_lag}, and rules version {version} allow {most} at most."
        yield Finding("config", message, log.line("rollout.max_lag"))
    yield from platform_findings(log, config, version)
    yield from expect(log, "global_batch_size", config.samples_per_step, "batch-size")
    yield from expect(log, "max_sequence_length", config.max_sequence_length, "config")
    if config.division == "closed":
        yield from _closed_division(log, config, version)
    start = 0
    if resumed := log.first("resumed_from_step"):
        start = int(number(resumed.value) or 0)
        message = f"The run was resumed after step {start}, so its time is no time to target."
        yield Finding("resumed", message, resumed.line, status="failed" if config.division == "closed" else "warning")
    yield from _steps(log, config, start)
    yield from figure_findings(log, config, version)
    yield from clock_findings(log, config, RULES[version])
    yield from _evaluations(log, config, start)
    if config.eval.provisional:
        yield Finding("provisional", "The target is provisional: no reference runs back it yet.", status="warning")


def _closed_division(log: Log, config: Config, version: int) -> Iterator[Finding]:
    for name, message in closed_division_violations(config, version).items():
        yield Finding("closed-division", message, log.line(KEYS[name].log_name))
    for name, message in range_violations(config, version).items() if RULES[version].is_strict else ():
        yield Finding("range", message, log.line(KEYS[name].log_name))
    yield from expect(log, "verifier_version", RULES[version].grading_contract, "verifier")
    if version >= 3:
        yield from _pins(log, config)
    data, counts = config.data, yaml.safe_load(PROBLEM_COUNTS.read_bytes())
    for split, pin in (("train", data.train_sha256), ("eval", data.eval_sha256)):
        if pin:
            yield from expect(log, f"{split}_data_sha256", pin, "data")
        if pin in counts:
            yield from expect(log, f"{split}_samples", counts[pin], "samples")
    if not data.eval and not data.eval_sha256:
        yield from expect(log, "eval_samples", min(data.holdout, data.eval_limit or data.holdout), "samples")


def _pins(log: Log, config: Config) -> Iterator[Finding]:
    if config.model.sha256:
        yield from expect(log, "model_sha256", config.model.sha256, "model")
    else:
        message = "The benchmark pins no hash of its model, so only `replay` compares the model with the hub's."
        yield Finding("model", message, status="warning")
    if (logged := log.value("benchmark_sha256")) != (here := definition_sha256(config.benchmark)):
        known = f"The one here has {here}" if here else "You lack it"
        message = (
            f"The run's definition of {config.benchmark} has SHA-256 {logged}. {known}. "
            f"Put the run's definition in the folder that {BENCHMARKS_VARIABLE} names."
        )
        yield Finding("definition", message, log.line("benchmark_sha256"))


def _steps(log: Log, config: Config, start: int) -> Iterator[Finding]:
    step = start
    for step, event in enumerate(log.all("tracked_stats"), start + 1):
        position = event.metadata.get("step"), event.metadata.get("samples_count")
        if position != (step, step * config.samples_per_step):
            yield Finding("samples", f"Step {step} was due, with {step * config.samples_per_step} samples.", event.line)
            return
    stop, curve = log.first("run_stop"), log.curve()
    if stop and (log.succeeded or "samples_count" in stop.metadata):  # a fault logs no count
        samples = step * config.samples_per_step
        position = stop.metadata.get("step"), stop.metadata.get("samples_count")
        if position != (step, samples) or (curve and curve[-1].samples != samples):
            message = f"The steps add up to {samples} samples, which run_stop and the last evaluation must give."
            yield Finding("samples", message, stop.line)


def _evaluations(log: Log, config: Config, step: int) -> Iterator[Finding]:
    reached, answers = None, (number(log.value("eval_samples")) or 0) * (config.eval.samples or 1)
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
        if not answers >= 1 or not math.isclose(event.value * answers, round(event.value * answers), abs_tol=1e-6):
            yield Finding("accuracy", f"No count of {answers} answers gives an accuracy of {event.value}.", event.line)
        if reached:
            yield Finding("stop", f"The run went on after it reached the target in line {reached.line}.", event.line)
        elif event.value >= config.eval.target:
            reached = event
            if config.division == "closed" and not config.evaluation_scheduled(step):
                message = "The target was reached only in the unscheduled evaluation at max_steps. Raise max_steps."
                yield Finding("schedule", message, event.line)

    if log.succeeded and not reached:
        message = f"success is claimed, but no evaluation reached {config.eval.target:g}."
        yield Finding("status", message, log.line("run_stop"))
    elif reached and not log.succeeded:
        yield Finding("status", "An evaluation reached the target, but the run did not end in success.", reached.line)
