"""Keep a closed submission valid after its benchmark is calibrated, and time it against the new target if possible."""

from dataclasses import replace

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.closed import fixed_differences
from reasoning_grpo.config.definitions import (
    CALIBRATION_KEYS,
    build_config,
    definition_sha256,
    read_layer,
    shipped,
    shipped_benchmark,
)
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import InvalidConfig
from reasoning_grpo.output.log import Log, logged_config, number
from reasoning_grpo.tools.review.run_sets import RunSet
from reasoning_grpo.tools.review.scoring.references import EarlierDefinition, references_of

TARGET_KEYS = ("eval.target", "eval.provisional", "eval.first_samples")
LOGGED_HASHES = {
    "model.sha256": "model_sha256",
    "data.train_sha256": "train_data_sha256",
    "data.eval_sha256": "eval_data_sha256",
}


class NotRetimable(Exception):
    """The logs do not tell when the runs would have reached the new target."""


def definitions_so_far(benchmark: str) -> list[EarlierDefinition]:
    """List the definitions that a calibration made now would replace, for its RCP file."""
    references = references_of(benchmark, RULES[RULES_VERSION])
    known = list(references.earlier_definitions) if references else []
    if current := shipped_benchmark(benchmark, RULES_VERSION):
        values = {name: value for name, value in current.values().items() if KEYS[name].kind != "free"}
        known.append(EarlierDefinition(sha256=definition_sha256(benchmark), config=values))
    return known


def earlier_definition(log: Log) -> Config | None:
    """Return the definition that a closed run ran under, if a calibration has replaced it.

    It must be on record, as the shipped file or in the RCP file. A log cannot declare one of its own.
    """
    rules, logged_hash = log.rules, log.value("benchmark_sha256")
    if not (log.is_ours and rules.pins_definition and log.value("submission_division") == "closed"):
        return None
    try:
        config = logged_config(log)
    except InvalidConfig:
        return None
    current = shipped_benchmark(config.benchmark, rules.version)
    current_hash = definition_sha256(config.benchmark, rules.version)
    if not current or (logged_hash == current_hash and not fixed_differences(config, current)):
        return None
    references = references_of(config.benchmark, RULES[RULES_VERSION] if current_hash else rules)
    recorded = list(references.earlier_definitions) if references else []
    if current_hash and (shipped_file := shipped("benchmarks").get(config.benchmark)):
        recorded.append(EarlierDefinition(sha256=None, config=read_layer(shipped_file)))
    candidates = (build_config(earlier.config) for earlier in recorded if earlier.sha256 == logged_hash)
    return next((candidate for candidate in candidates if not fixed_differences(config, candidate)), None)


def retimed(runs: RunSet) -> RunSet:
    """Return the runs as they would have ended under today's definition. Those that ran under it stay as they are."""
    if not all(map(earlier_definition, runs.logs)):
        return runs
    current = shipped_benchmark(runs.logs[0].benchmark, runs.logs[0].rules.version)
    assert current
    result = replace(runs, logs=[_retimed(log, current) for log in runs.logs])
    if (missed := sum(not log.succeeded for log in result.scored)) > 1:
        raise NotRetimable(f"{missed} runs never reached the new target of {current.eval.target:g}")
    return result


def may_miss_the_target(runs: RunSet) -> bool:
    """Test whether a set stays valid although several runs missed, because its target was only a guess."""
    if not all(log.is_ours and log.value("target_provisional") is True for log in runs.logs):
        return False
    try:
        if retimed(runs) is not runs:
            return True
    except NotRetimable:
        pass
    return all(log.succeeded or _ran_its_course(log) for log in runs.logs)


def _ran_its_course(log: Log) -> bool:
    """Test whether a closed run took at least the samples that its definition allows for."""
    definition = earlier_definition(log) or shipped_benchmark(log.benchmark, log.rules.version)
    if not (definition and log.value("submission_division") == "closed" and (stop := log.first("run_stop"))):
        return False
    return (number(stop.metadata.get("samples_count")) or 0) >= definition.max_steps * definition.samples_per_step


def _retimed(log: Log, current: Config) -> Log:
    """End the log at the first evaluation that today's definition schedules and that reaches its target."""
    config = logged_config(log)
    differing = [name for name in fixed_differences(config, current) if name not in CALIBRATION_KEYS]
    differing += [name for name, key in LOGGED_HASHES.items() if current.value(name) not in (None, log.value(key))]
    if differing:
        raise NotRetimable(f"the benchmark has also changed in {', '.join(differing)}")
    config = changed(config, {name: current.value(name) for name in TARGET_KEYS})
    settings = {KEYS[name].log_name: current.value(name) for name in TARGET_KEYS}
    events = [replace(event, value=settings[event.key]) if event.key in settings else event for event in log.events]
    accuracies = {point.samples: point.accuracy for point in log.curve()}

    step = config.next_evaluation(after=0)
    while (samples := step * config.samples_per_step) in accuracies:
        if config.eval.is_reached_by(accuracies[samples]):
            return _ending_at(replace(log, events=events), step, samples)
        step = config.next_evaluation(after=step)
    if samples < max(accuracies, default=0):
        raise NotRetimable(f"{log.path.name} has no evaluation at {samples} samples, where one is now due")
    if log.succeeded:
        raise NotRetimable(
            f"{log.path.name} stopped at its own target, before an evaluation that counts for {config.eval.target:g}"
        )
    return replace(log, events=events)


def _ending_at(log: Log, step: int, samples: int) -> Log:
    update = next((event for event in log.all("weights_update") if event.metadata.get("step") == step), None)
    if not (update and (stop := log.first("run_stop"))):
        raise NotRetimable(f"{log.path.name} is incomplete")
    kept = [event for event in log.events if event is not stop and (number(event.metadata.get("step")) or 0) <= step]
    ending = {"status": "success", "step": step, "samples_count": samples}
    return replace(log, events=[*kept, replace(stop, time_ms=update.time_ms, metadata=ending)])
