"""Check the rules that follow from a run's own config."""

import math
from collections.abc import Iterator

import yaml

from reasoning_grpo.config import Config, closed_division_violations, definitions
from reasoning_grpo.config.closed import range_violations
from reasoning_grpo.config.definitions import BENCHMARKS_VARIABLE, definition_sha256
from reasoning_grpo.config.engine_options import lowered_precisions
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.config.schema import KEYS, UNLOGGED
from reasoning_grpo.config.secrets import keys_with_secrets
from reasoning_grpo.errors import InvalidConfig
from reasoning_grpo.output.log import Log, logged_config, number
from reasoning_grpo.tools.findings import Finding, expect
from reasoning_grpo.tools.review.rules.step_rules import clock_findings, metric_findings
from reasoning_grpo.tools.review.scoring.recalibration import earlier_definition

PROBLEM_COUNTS = definitions.CONFIGS / "problem_counts.yaml"


def status_findings(log: Log) -> Iterator[Finding]:
    """Fail a run that did not succeed, which MLPerf's common rules would accept."""
    if (stop := log.first("run_stop")) and not log.ended_as_planned:
        message = f"The run's status is {stop.metadata.get('status')!r}: it has no time to target."
        yield Finding("missed", message, stop.line)


def run_findings(log: Log) -> Iterator[Finding]:
    for event in log.all("cache_clear"):
        if event.value is not True:
            message = "The caches were not cleared. A submission's runs clear them, as does a run with CLEAR_CACHES=1."
            yield Finding("cache", message, event.line, status="warning")
    rules = log.rules
    if not log.has_known_rules or log.value("run_format_version") != rules.run_format:
        given = " and ".join(f"{key} is {log.value(key)!r}" for key in ("rules_version", "run_format_version"))
        message = f"{given}; this release checks the rules up to version {RULES_VERSION}."
        yield Finding("format", message, log.line("run_format_version"))
        return
    if not rules.is_current:
        message = f"The run is judged by rules version {rules.version}, which it ran under."
        yield Finding("earlier-rules", message, status="warning")
    yield from _logged_keys(log)
    try:
        config = logged_config(log)
    except InvalidConfig as error:
        for fault in error.faults:
            yield _key_finding(log, "config", fault.key or "", str(fault))
        return

    if config.rollout.max_lag > rules.max_lag:
        limit = f"the rules of version {rules.version} allow {rules.max_lag} at most"
        message = f"rollout.max_lag is {config.rollout.max_lag}, and {limit}."
        yield Finding("config", message, log.line("rollout.max_lag"))
    yield from _platform(log, config)
    yield from expect(log, "global_batch_size", config.samples_per_step, "batch-size")
    yield from expect(log, "max_sequence_length", config.max_sequence_length, "config")
    if config.division == "closed":
        yield from _closed_division(log, config)
    start = 0
    if resumed := log.first("resumed_from_step"):
        start = int(number(resumed.value) or 0)
        message = f"The run was resumed after step {start}, so its time is no time to target."
        yield Finding("resumed", message, resumed.line, status="failed" if config.division == "closed" else "warning")
    yield from _steps(log, config, start)
    yield from metric_findings(log, config)
    yield from clock_findings(log, config)
    yield from _evaluations(log, config, start)
    if config.eval.target is None:
        yield from _fixed_budget(log, config, start)
    elif config.eval.provisional:
        yield Finding("provisional", "The target is provisional: no reference runs back it yet.", status="warning")


def _fixed_budget(log: Log, config: Config, start: int) -> Iterator[Finding]:
    if log.ended_as_planned and (steps := start + len(log.all("tracked_stats"))) != config.max_steps:
        message = f"The run claims to be completed after {steps} of its {config.max_steps} steps."
        yield Finding("status", message, log.line("run_stop"))
    if start == 0 and log.first("run_start") and (count := len(log.all("initial_accuracy"))) != 1:
        yield Finding("schedule", f"initial_accuracy is logged {count} times, not once.", log.line("run_start"))


def _logged_keys(log: Log) -> Iterator[Finding]:
    """Require each config key of the run's rules once, and no key of later rules."""
    known = log.rules.config_keys
    for name, key in KEYS.items():
        events = log.all(key.log_name)
        if len(events) > 1 or (not events and name not in UNLOGGED and name in known):
            line = events[-1].line if events else None
            yield Finding("config", f"{name} is logged {len(events)} times, not once.", line)
        elif events and name not in known:
            yield Finding("config", f"{name} did not exist under rules version {log.rules.version}.", events[0].line)


def _key_finding(log: Log, rule: str, name: str, message: str) -> Finding:
    """Point at a config key's line. `message` may quote the value, so it is replaced if that holds a secret."""
    key = KEYS.get(name) or KEYS.get(".".join(name.split(".")[:2]))
    if key and keys_with_secrets({name: log.value(key.log_name)}):
        message = f"{name} has a value that is not allowed. It is not shown, because it seems to hold a secret."
    return Finding(rule, message, log.line(key.log_name) if key else None)


def _platform(log: Log, config: Config) -> Iterator[Finding]:
    """Require the logged engine, devices and precisions to follow from the config."""
    for key in log.rules.events:
        if len(events := log.all(key)) != 1:
            yield Finding("platform", f"{key} is logged {len(events)} times, not once.", log.line(key))
    system, device, backend = config.system, log.value("device"), log.value("generation_backend")
    on_cpu = device == "cpu"
    if (on_cpu and system.needs_accelerator) or (system.device == "cpu" and not on_cpu):
        yield Finding("platform", f"device is {device!r}, which the system keys rule out.", log.line("device"))
    yield from expect(log, "devices", system.devices, "platform")
    yield from expect(log, "micro_batch_size", system.micro_batch(on_cpu), "platform")

    precision = "fp32" if system.full_precision(on_cpu) else "bfloat16"
    yield from expect(log, "lowest_numerical_precision_in_comm", precision, "platform")
    if system.has_custom_engine:  # it reports its name and precisions itself
        return
    if backend not in (("vllm", "transformers") if system.engine == "auto" else (system.engine,)):
        message = f"generation_backend is {backend!r}, but system.engine is {system.engine}."
        yield Finding("platform", message, log.line("generation_backend"))
    lowered = lowered_precisions(system.engine_options) if backend == "vllm" else {}
    for part in ("linear", "attn"):
        yield from expect(log, f"lowest_numerical_precision_in_{part}", lowered.get(part, precision), "platform")


def _closed_division(log: Log, config: Config) -> Iterator[Finding]:
    rules, earlier = log.rules, earlier_definition(log)
    if earlier:
        message = f"The run is judged by the definition that it ran under. {config.benchmark} was calibrated since."
        yield Finding("earlier-definition", message, status="warning")
    for name, message in closed_division_violations(config, rules.version, earlier).items():
        yield _key_finding(log, "closed-division", name, message)
    if rules.limits_tunable_keys:
        for name, message in range_violations(config, rules.version, earlier).items():
            yield _key_finding(log, "range", name, message)
    yield from expect(log, "verifier_version", rules.grading_contract, "verifier")
    if rules.pins_definition:
        yield from _model_pin(log, config)
        if not earlier:
            yield from _definition_pin(log, config)
    data, counts = config.data, yaml.safe_load(PROBLEM_COUNTS.read_bytes())
    for split, pin in (("train", data.train_sha256), ("eval", data.eval_sha256)):
        if pin:
            yield from expect(log, f"{split}_data_sha256", pin, "data")
        if pin in counts:
            yield from expect(log, f"{split}_samples", counts[pin], "samples")
    if not data.eval and not data.eval_sha256:
        yield from expect(log, "eval_samples", min(data.holdout, data.eval_limit or data.holdout), "samples")


def _model_pin(log: Log, config: Config) -> Iterator[Finding]:
    if config.model.sha256:
        yield from expect(log, "model_sha256", config.model.sha256, "model")
    else:
        message = "The benchmark pins no hash of its model, so only `replay` compares the model with the hub's."
        yield Finding("model", message, status="warning")


def _definition_pin(log: Log, config: Config) -> Iterator[Finding]:
    if (logged := log.value("benchmark_sha256")) != (here := definition_sha256(config.benchmark, log.rules.version)):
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
            yield Finding(
                "samples", f"Expected step {step}, with {step * config.samples_per_step} samples.", event.line
            )
            return
    stop, curve = log.first("run_stop"), log.curve()
    if stop and (log.ended_as_planned or "samples_count" in stop.metadata):  # an aborted run logs no count
        samples = step * config.samples_per_step
        position = stop.metadata.get("step"), stop.metadata.get("samples_count")
        if position != (step, samples) or (curve and curve[-1].samples != samples):
            message = f"The steps add up to {samples} samples, which run_stop and the last evaluation must give."
            yield Finding("samples", message, stop.line)


def _evaluations(log: Log, config: Config, step: int) -> Iterator[Finding]:
    reached, completions = None, (number(log.value("eval_samples")) or 0) * (config.eval.samples or 1)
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
        correct = event.value * completions
        if not completions >= 1 or not math.isclose(correct, round(correct), abs_tol=1e-6):
            message = f"No count of {completions} completions gives an accuracy of {event.value}."
            yield Finding("accuracy", message, event.line)
        if reached:
            yield Finding("stop", f"The run went on after it reached the target in line {reached.line}.", event.line)
        elif config.eval.is_reached_by(event.value):
            reached = event
            if config.division == "closed" and not config.evaluation_scheduled(step):
                message = "The target was reached only in the unscheduled evaluation at max_steps. Raise max_steps."
                yield Finding("schedule", message, event.line)

    if log.succeeded and not reached:
        message = f"success is claimed, but no evaluation reached the target of {config.eval.target}."
        yield Finding("status", message, log.line("run_stop"))
    elif reached and not log.succeeded:
        yield Finding("status", "An evaluation reached the target, but the run did not end in success.", reached.line)
