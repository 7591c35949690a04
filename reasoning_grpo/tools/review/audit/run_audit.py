"""Audit a whole run: its files against each other, and each attempt against its records."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from reasoning_grpo.config.schema import RECIPE_KEYS
from reasoning_grpo.environments.classes import import_environment
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import Log, logged_config, read_log
from reasoning_grpo.output.rows import UnreadableRecord
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.audit.agreement import config_findings, copy_findings, data_findings
from reasoning_grpo.tools.review.audit.attempt_audit import AttemptAudit, resumed_from
from reasoning_grpo.tools.review.audit.episode_audit import NotDeterministic
from reasoning_grpo.tools.review.audit.regrading import Regrader, audit_verifier
from reasoning_grpo.tools.review.run_sets import failed_manifests, find_run_sets, records_of
from reasoning_grpo.verifier.grading import Verifier
from reasoning_grpo.verifier.rewards import import_reward

MAX_FINDINGS = 50


def audit_runs(paths: Sequence[Path], reward: str | None, environment: str | None = None) -> list[CheckResult]:
    require_importable(reward, environment)
    sets = find_run_sets(paths)
    with audit_verifier() as verifier:
        results = [audit_run(log, verifier, reward, environment=environment) for runs in sets for log in runs.logs]
    return results + failed_manifests(sets)


def require_importable(reward: str | None, environment: str | None) -> None:
    """Refuse a mistake in the custom code that the reviewer named, which would pass for a fault of the run."""
    if reward:
        import_reward(reward)
    if environment:
        import_environment(environment)


def audit_run(
    log: Log,
    verifier: Verifier,
    reward: str | None = None,
    last_step: int | None = None,
    environment: str | None = None,
) -> CheckResult:
    findings: list[Finding] = []
    try:
        for finding in _every_attempt(log, verifier, reward, environment, last_step):
            findings.append(finding)
            if sum(found.is_failure for found in findings) == MAX_FINDINGS:
                findings.append(Finding("records", f"The audit stopped after {MAX_FINDINGS} errors."))
                break
    except UnreadableRecord as error:
        findings.append(Finding("records", str(error), error.line, file=error.path))
    except NotDeterministic as error:  # it has no step, since no step is known to be false
        findings.append(Finding("not-deterministic", str(error)))
    except BadInput:
        findings.append(Finding("format", "The log holds no config of this benchmark, so there is nothing to replay."))
    return CheckResult(log.path, findings)


def logged_attempts(log: Log) -> list[tuple[Log, int | None]]:
    """Return the logs that make up a resumed run, newest first, each with the last of its steps that counts."""
    attempts: list[tuple[Log, int | None]] = [(log, None)]
    unseen = resumed_from(log)
    for attempt in map(read_log, reversed(records_of(log).earlier_logs())):
        if (start := resumed_from(attempt)) < unseen and attempt.first("run_start"):
            steps = [event.metadata.get("step") for event in attempt.all("tracked_stats")]
            if steps[: unseen - start] != [*range(start + 1, unseen + 1)]:
                break
            attempts.append((attempt, unseen))
            unseen = start
    return attempts


def _every_attempt(
    log: Log, verifier: Verifier, reward: str | None, environment: str | None, last_step: int | None
) -> Iterator[Finding]:
    attempts, recipe = logged_attempts(log), logged_config(log)
    yield from chain(copy_findings(log), config_findings(log, recipe), data_findings(log))
    for attempt, attempt_end in attempts:
        config, last = logged_config(attempt), min(filter(None, (attempt_end, last_step)), default=None)
        if changes := [name for name in RECIPE_KEYS if config.value(name) != recipe.value(name)]:
            message = f"This attempt's recipe differs from the last one's in {', '.join(changes)}."
            yield Finding("agreement", message, file=attempt.path)
        # AttemptAudit fails a log that names another contract, or none.
        with closing(Regrader(config, attempt.rules.grading_contract, verifier, reward, environment)) as regrader:
            for finding in AttemptAudit(attempt, records_of(log), config, regrader, last).findings():
                yield finding if attempt is log else replace(finding, file=finding.file or attempt.path)
    if unseen := resumed_from(attempts[-1][0]):
        yield Finding(
            "records", f"The run was resumed, and no attempt_N.txt holds the log of the steps up to {unseen}."
        )
