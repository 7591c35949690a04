"""A set of runs' time to target, by MLPerf's rules."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from reasoning_grpo.compliance.check import check_set
from reasoning_grpo.compliance.findings import CheckResult, Finding
from reasoning_grpo.compliance.references import References, shipped_references
from reasoning_grpo.compliance.run_sets import RUNS_IN_A_SUBMISSION, RunSet
from reasoning_grpo.compliance.submission_rules import set_findings
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runs.log import Log, number


@dataclass
class Score:
    runs: RunSet
    checks: list[CheckResult]
    mean_minutes: float | None = None
    scale: float = 1.0
    rcp_test: str = "Not made."
    findings: list[Finding] = field(default_factory=list)

    @property
    def minutes(self) -> float | None:
        return self.mean_minutes and self.mean_minutes * self.scale

    @property
    def verdict(self) -> CheckResult:
        return CheckResult(self.runs.folder or Path("runs"), self.findings)


def olympic_mean(values: list[float]) -> float:
    """Without the lowest and the highest. It is infinite if two are."""
    return fmean(sorted(values)[1:-1])


def minutes_to_target(log: Log) -> float:
    """A run that missed the target, or was resumed, counts as the slowest."""
    timed = log.succeeded and not log.first("resumed_from_step")
    return log.seconds / 60 if timed and log.seconds else math.inf


def score_runs(runs: RunSet, references: References | None = None) -> Score:
    score = Score(runs, check_set(runs, scoring=True))
    logs, findings = runs.logs, score.findings
    if broken := sorted({finding.rule for check in score.checks for finding in check.findings if finding.is_failure}):
        findings.append(Finding("rules", f"The logs fail today's rules: {', '.join(broken)}. `check` gives details."))
    if not runs.submission:  # whose check has covered these
        findings += set_findings(logs)
    notable = (one for check in score.checks for one in check.findings if one.rule in ("earlier-rules", "interrupted"))
    findings += dict.fromkeys(one for one in notable if not one.is_failure)
    if any(log.value("target_provisional") for log in logs):
        findings.append(
            Finding("provisional", "The target is provisional: no reference runs back it.", is_failure=False)
        )

    minutes = list(map(minutes_to_target, logs))
    if len(logs) < RUNS_IN_A_SUBMISSION:
        findings.append(Finding("runs", f"A score needs {RUNS_IN_A_SUBMISSION} runs; there are {len(logs)}."))
    elif math.isinf(olympic_mean(minutes)):
        findings.append(Finding("runs", f"{minutes.count(math.inf)} runs have no time to target; only one may miss."))
    else:
        score.mean_minutes = olympic_mean(minutes)
        if references := references or shipped_references(logs[0]):
            _test_convergence(score, references)
        else:
            score.rcp_test = "Not made: these runs have no reference convergence points."
    return score


def _test_convergence(score: Score, references: References) -> None:
    logs = score.runs.logs
    try:
        mismatches = references.mismatches(logs[0])
    except BadInput:
        mismatches = ["config"]
    batch_size = number(logs[0].value("global_batch_size"))
    if mismatches or not batch_size:
        differing = ", ".join(mismatches) or "global_batch_size"
        score.findings.append(Finding("rcp", f"The references are for another recipe. It differs in: {differing}."))
        return
    from reasoning_grpo.compliance.convergence import judge_convergence  # scipy is slow to import

    samples = [log.curve()[-1].samples if log.succeeded and log.curve() else math.inf for log in logs]
    result = judge_convergence(references, batch_size, samples)
    score.scale, score.rcp_test = result.scale, f"{'Passed' if result.passed else 'Failed'}. {result.explanation}"
    if not result.passed:
        score.findings.append(Finding("rcp", result.explanation))
    if references.rules_version != logs[0].rules_version:
        message = f"The references were made under rules version {references.rules_version}, with the same recipe."
        score.findings.append(Finding("rcp", message, is_failure=False))
    if shortcomings := references.shortcomings():
        score.findings.append(Finding("rcp", f"The references are few: {'; '.join(shortcomings)}.", is_failure=False))
