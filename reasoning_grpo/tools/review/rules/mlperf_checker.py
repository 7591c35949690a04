"""Run mlperf-logging's compliance checker on the rule files that apply to a log."""

import re
from pathlib import Path

from mlperf_logging.benchmark_meta import get_allowed_benchmarks
from mlperf_logging.compliance_checker import mlp_compliance
from mlperf_logging.compliance_checker.mlp_parser.ruleset_610 import LogLine

from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import Finding

RULESET = "6.1.0"
RULESETS = [RULESET, "6.0.0", "5.1.0", "5.0.0", "4.1.0"]
TARGET_NOT_REACHED = "Failed checks for eval_accuracy"
OUR_RULES = Path(__file__).with_name("rules.yaml")


def rulesets_of(benchmark: str) -> list[str]:
    """Return the rulesets of the MLPerf rounds that included the benchmark, newest first."""
    return [ruleset for ruleset in RULESETS if benchmark in get_allowed_benchmarks("training", ruleset)]


def is_official(log: Log) -> bool:
    """Test whether a log comes from an official MLPerf benchmark, so that only MLPerf's rules apply."""
    return not log.is_ours and bool(rulesets_of(log.benchmark))


def satisfied_rulesets(log: Log) -> list[str]:
    """Return the rulesets that an official log satisfies, since it does not name its round."""
    return [ruleset for ruleset in rulesets_of(log.benchmark) if not _findings(log, ruleset)]


def mlperf_findings(log: Log) -> list[Finding]:
    if not is_official(log):
        return _findings(log, RULESET)
    if satisfied := satisfied_rulesets(log):
        message = (
            f"It satisfies MLPerf's ruleset {' and '.join(satisfied)}. The log does not say which round it is from."
        )
        return [] if RULESET in satisfied else [Finding("ruleset", message, status="warning")]
    return min((_findings(log, ruleset) for ruleset in rulesets_of(log.benchmark)), key=len)


def _findings(log: Log, ruleset: str) -> list[Finding]:
    folder, rules = Path(mlp_compliance.__file__).with_name(f"training_{ruleset}"), [OUR_RULES]
    if is_official(log):
        division = "open" if log.value("submission_division") == "open" else "closed"
        rules = [folder / f"{division}_{name}.yaml" for name in ("common", log.benchmark)]
    lines = [
        LogLine(
            f"line {event.line}",
            event.time_ms,
            event.key,
            {"value": event.value, "metadata": event.metadata},
            event.line,
        )
        for event in log.events
    ]
    messages: list[tuple[str, str]] = []
    for file in (folder / "common.yaml", *rules):
        # One checker per file, because a key that is named again loses its earlier failure.
        checker = mlp_compliance.ComplianceChecker("training", ruleset, quiet=False, werror=True)
        checker.configured_checks(lines, str(file))
        # The rules have queued a path made from the log's own text, which would be run as code.
        mlp_compliance.enqueued_configs.clear()
        messages += [*checker.overwritable.items(), *(("events", message) for message in checker.not_overwritable)]
    if log.first("run_stop") and not log.succeeded:  # status_findings reports a miss, which a set may have once
        messages = [(key, message) for key, message in messages if not message.startswith(TARGET_NOT_REACHED)]
    return list(dict.fromkeys(_finding(key, message) for key, message in messages))


def _finding(key: str, message: str) -> Finding:
    line = re.search(r"^line (\d+)$", message, re.MULTILINE)
    test = re.search(r"(?:failed test: |CHECK code:\n)(.*)", message)
    text = f"{key} fails `{test[1].strip()}`" if test else message.partition("\n")[0]
    return Finding(f"mlperf:{key}", text, int(line[1]) if line else None)
