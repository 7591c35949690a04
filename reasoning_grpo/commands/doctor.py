"""`doctor`: say whether a benchmark will run on this system."""

import json
import sys

from reasoning_grpo.config import Config
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.tools.doctor.checks import CHECKS
from reasoning_grpo.tools.doctor.examination import examine
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.tables import table_text

WIDTHS = (max(map(len, CHECKS)), len("warning"))


def doctor(config: Config, node: Node, seconds: float, as_json: bool) -> int:
    findings = []
    for finding in examine(config, node, seconds):
        findings.append(finding)
        if node.is_main:
            print(_table_rows(finding), file=sys.stderr if as_json else sys.stdout, flush=True)
    ready = all(finding.status in ("passed", "warning") for finding in findings)
    if as_json and node.is_main:
        print(json.dumps({"ready": ready, "benchmark": config.benchmark, "checks": list(map(_as_json, findings))}))
    elif node.is_main:
        print(f"\n{'Ready' if ready else 'Not ready'} for {config.benchmark}.")
    return 0 if ready else 1


def _status(finding: Finding) -> str:
    return "ok" if finding.status == "passed" else finding.status


def _as_json(finding: Finding) -> dict[str, str]:
    return {"name": finding.rule, "status": _status(finding), "detail": finding.message, "fix": finding.fix}


def _table_rows(finding: Finding) -> str:
    rows = [[finding.rule, "FAILED" if finding.is_failure else _status(finding), finding.message]]
    if finding.fix:
        rows.append(["", "", f"Fix: {finding.fix}"])
    return table_text(rows, min_widths=WIDTHS)
