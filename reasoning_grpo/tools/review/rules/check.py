"""Check logs against the rules, individually and as a set."""

from collections.abc import Sequence
from dataclasses import replace

from reasoning_grpo.output.log import MARK, Log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.audit.agreement import copy_findings
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official, mlperf_findings
from reasoning_grpo.tools.review.rules.run_rules import run_findings, status_findings
from reasoning_grpo.tools.review.rules.submission_rules import seed_plan_findings, submission_findings
from reasoning_grpo.tools.review.run_sets import RunSet, failed_manifests
from reasoning_grpo.tools.review.scoring.recalibration import may_miss_the_target

MAX_BROKEN_LINES = 50  # that are named


def check_log(log: Log) -> CheckResult:
    broken_lines = log.broken_lines[:MAX_BROKEN_LINES]
    findings = [Finding("format", "This event is truncated or malformed.", line) for line in broken_lines]
    if not log.events:
        findings.append(Finding("format", f"No {MARK}event was found: this is not an MLPerf log."))
    elif is_official(log) or log.is_ours:
        findings += [*mlperf_findings(log), *status_findings(log)]
        if log.is_ours:
            findings += [*run_findings(log), *copy_findings(log)]
    else:
        findings.append(
            Finding("format", "Not judged: it is truncated, or is neither our log nor one of MLPerf v4.1 or later.")
        )
    return CheckResult(log.path, findings)


def check_sets(sets: Sequence[RunSet]) -> list[CheckResult]:
    return [*(result for runs in sets for result in check_set(runs)), *failed_manifests(sets)]


def check_set(runs: RunSet, scoring: bool = False) -> list[CheckResult]:
    """Return a result per log, and one for a submission as a whole. In a scored set, one run may miss the target."""
    results = []
    few_missed = sum(not log.succeeded for log in runs.scored) <= 1
    may_miss = (scoring or runs.submission) and (few_missed or may_miss_the_target(runs))
    for log in runs.logs:
        findings = check_log(log).findings
        for index, finding in enumerate(findings):
            if finding.rule == "missed" and may_miss:
                findings[index] = replace(finding, status="warning")
            elif finding.rule == "cache" and runs.submission and log.value("submission_division") == "closed":
                findings[index] = replace(finding, status="failed")
        results.append(CheckResult(log.path, findings))
    if runs.submission and runs.folder:
        results.append(CheckResult(runs.folder, list(submission_findings(runs, runs.folder, runs.submission))))
    elif runs.folder and any(log.seed_plan for log in runs.logs):
        results.append(CheckResult(runs.folder, list(seed_plan_findings(runs.logs))))
    return results
