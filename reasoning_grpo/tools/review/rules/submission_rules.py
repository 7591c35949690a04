"""Check the rules that hold across the runs of a submission."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from reasoning_grpo.config.schema import KEYS, RECIPE_KEYS
from reasoning_grpo.output.log import Log, read_log
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.packages.privacy import CONFIG_NAMES, masked
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official
from reasoning_grpo.tools.review.rules.system_description import description_findings
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, interrupted_attempts, records_of

# Events that identify the workload, besides the config.
IDENTITY = ["train_data_sha256", "eval_data_sha256", "verifier_version", "model_sha256"]
RECIPE = [KEYS[name].log_name for name in RECIPE_KEYS if name != "seed"]
HYPERPARAMETERS = [*RECIPE, "global_batch_size", "submission_division", "rules_version", *IDENTITY]
SYSTEM = ["submission_platform", "system.ranks", "system.engine_devices", "system.nodes", "device"]


def submission_findings(runs: RunSet, folder: Path, root: Path) -> Iterator[Finding]:
    system, benchmark = folder.resolve().parts[-2:]
    names = [log.path.name for log in runs.logs]
    fewest = 1 if runs.logs[0].has_fixed_budget else MIN_RUNS  # a fixed budget gets no score
    expected = [f"result_{number}.txt" for number in range(max(len(names), fewest))]
    if names != expected and not is_official(runs.logs[0]):
        message = f"A submission has {MIN_RUNS} runs or more, numbered from 0; this has {', '.join(names)}."
        yield Finding("runs", message)
    yield from seed_plan_findings(runs.logs)
    yield from set_findings(runs.logs)
    for log in runs.logs:
        yield from _interruptions(log)
        for key, name in (("submission_benchmark", benchmark), ("submission_platform", system)):
            if (event := log.first(key)) and event.value != name and not is_official(log):
                yield Finding(
                    "layout", f"{key} is {event.value!r}, but its folder is {name}.", event.line, file=log.path
                )
    yield from description_findings(root / "systems" / f"{system}.json", runs.logs[0])


def seed_plan_findings(logs: Sequence[Log]) -> Iterator[Finding]:
    """Require the logs to be all the runs of one seed plan, in order."""
    if not any(log.rules.plans_seeds for log in logs):
        return
    if not (plan := next(filter(None, (log.seed_plan for log in logs)), None)):
        yield Finding("draw", "These seeds follow from no logged nonce. Make a submission with --runs.")
        return
    if plan.runs != len(logs):
        yield Finding("draw", f"The seeds were planned for {plan.runs} runs, but there are {len(logs)}. Keep them all.")
        return
    for number, log in enumerate(logs):
        if log.seed_plan != (expected_plan := replace(plan, run=number)) or log.value("seed") != expected_plan.seed:
            message = f"This is not run {number} of the submission's seed plan, whose seed is {expected_plan.seed}."
            yield Finding("draw", message, log.line("seed"), file=log.path)


def _interruptions(log: Log) -> Iterator[Finding]:
    attempts, logged = interrupted_attempts(records_of(log)), log.value("interrupted_attempts") or 0
    if len(attempts) != logged:
        message = f"The run had {logged!r} interrupted attempts, but {len(attempts)} are on record."
        yield Finding("interrupted", message, log.line("interrupted_attempts"), file=log.path)
    for earlier in (read_log(attempt.log) for attempt in attempts if attempt.log.exists()):
        if earlier.first("seed") and earlier.value("seed") != log.value("seed"):
            yield Finding(
                "interrupted", f"The run was repeated with another seed, in {log.path.name}.", file=earlier.path
            )
        steps = len(earlier.all("tracked_stats"))
        message = f"{log.path.name} is a new attempt. This one was interrupted after {steps} steps."
        yield Finding("interrupted", message, status="warning", file=earlier.path)


def set_findings(logs: Sequence[Log]) -> Iterator[Finding]:
    yield from seed_findings(logs)
    yield from differences(logs, [*HYPERPARAMETERS, *SYSTEM])
    if logs[0].rules.checks_description:
        yield from differences(logs, ["submission_org"])


def seed_findings(logs: Sequence[Log]) -> Iterator[Finding]:
    first_with: dict[str, Log] = {}
    for log in logs:
        if (seed := log.first("seed")) and (other := first_with.setdefault(str(seed.value), log)) is not log:
            yield Finding("seeds", f"Seed {seed.value} is also that of {other.path}.", seed.line, file=log.path)


def differences(logs: Sequence[Log], keys: Collection[str]) -> Iterator[Finding]:
    first, *others = logs
    for log in others:
        for key in keys:
            if log.value(key) != first.value(key):
                name = CONFIG_NAMES.get(key, key)
                value, first_value = masked(name, log.value(key)), masked(name, first.value(key))
                message = f"{key} is {value!r}, but {first_value!r} in {first.path}."
                yield Finding("hyperparameters", message, log.line(key), file=log.path)
