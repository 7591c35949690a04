"""Whether one run's log keeps the rules."""

from reasoning_grpo.compliance.findings import CheckResult, Finding
from reasoning_grpo.compliance.log import MARK, Log
from reasoning_grpo.compliance.mlperf_checker import mlperf_findings
from reasoning_grpo.compliance.run_rules import run_findings


def check_log(log: Log) -> CheckResult:
    findings = [Finding("format", "This event is cut off or malformed.", line) for line in log.broken_lines]
    if log.events:
        findings += [*mlperf_findings(log), *run_findings(log)]
    else:
        findings.append(Finding("format", f"No {MARK}event was found: this is not an MLPerf log."))
    return CheckResult(log.path, findings)
