"""mlperf-logging's own compliance checker, run with our rules."""

import re
from pathlib import Path
from typing import Any

from mlperf_logging.compliance_checker import mlp_compliance
from mlperf_logging.compliance_checker.mlp_parser.ruleset_610 import LogLine

from reasoning_grpo.compliance.findings import Finding
from reasoning_grpo.compliance.log import Log

RULESET = "6.1.0"
OUR_RULES = Path(__file__).with_name("rules.yaml")


class _Checker(mlp_compliance.ComplianceChecker):
    def configured_checks(self, loglines: list[Any], config_file: str) -> None:
        super().configured_checks(loglines, config_file)
        # common.yaml has now queued a path made from the log's own text, which would be run as code.
        mlp_compliance.enqueued_configs.clear()
        super().configured_checks(loglines, str(OUR_RULES))


def mlperf_findings(log: Log) -> list[Finding]:
    lines = [
        LogLine(f"line {e.line}", e.time_ms, e.key, {"value": e.value, "metadata": e.metadata}, e.line)
        for e in log.events
    ]
    checker = _Checker("training", RULESET, quiet=False, werror=True)
    checker.check_loglines(lines, f"training_{RULESET}/common.yaml")
    messages = [*checker.overwritable.items(), *(("events", message) for message in checker.not_overwritable)]
    return [_finding(key, message) for key, message in messages]


def _finding(key: str, message: str) -> Finding:
    line = re.search(r"^line (\d+)$", message, re.MULTILINE)
    test = re.search(r"(?:failed test: |CHECK code:\n)(.*)", message)
    text = f"{key} fails `{test[1].strip()}`" if test else message.partition("\n")[0]
    return Finding(f"mlperf:{key}", text, int(line[1]) if line else None)
