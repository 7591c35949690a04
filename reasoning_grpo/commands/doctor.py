"""`doctor`: say whether a benchmark will run on this system. If a check ends the ranks, new ones do the rest."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BenchmarkError, Interrupted, LostPeer, RunFailed, error_from_json, error_to_json
from reasoning_grpo.launch.jobs import run_job
from reasoning_grpo.launch.nodes import Launchers, Node
from reasoning_grpo.models.folders import local_model_config, require_trainable
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.doctor.checks import CHECKS
from reasoning_grpo.tools.doctor.host_checks import HostChecks
from reasoning_grpo.tools.doctor.miniature import miniature_config, save_miniature
from reasoning_grpo.tools.doctor.rank_checks import PROGRESS
from reasoning_grpo.tools.findings import Finding, worst

WIDTHS = (max(map(len, CHECKS)), len("warning"))
TASK = "reasoning_grpo.tools.doctor.rank_checks:run_checks"
LEAST_SECONDS_TO_MEET = 120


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


def examine(config: Config, node: Node, seconds: float) -> Iterator[Finding]:
    """Yield one finding per check, the same on every node."""
    if real_model := local_model_config(config.model):
        require_trainable(real_model, config.max_sequence_length)
    small = miniature_config(config, real_model, seconds)
    launchers = node.launchers
    local = list(HostChecks(config, real_model).findings(seconds))
    try:
        by_node = launchers.all_gather(list(map(asdict, local)), max(seconds, LEAST_SECONDS_TO_MEET))
        hosts = [_worst_of_nodes(of_check) for of_check in zip(*by_node, strict=True)]
    except RunFailed as error:
        hosts = [*local, Finding("nodes", str(error), fix="Start it on every node.")]
    yield from hosts
    if lacking := [finding.rule for finding in hosts if finding.is_failure and finding.rule in ("devices", "nodes")]:
        fix = f"Fix the {lacking[0]} first."
        yield from (Finding(name, "The ranks cannot start.", status="skipped", fix=fix) for name in CHECKS)
        return

    with ExitStack() as stack:
        scratch = ""
        if node.is_main:
            parent = RunFolder.create(config.output_dir, "").path if config.output_dir else None
            scratch = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="doctor-", dir=parent, ignore_cleanup_errors=True)
            )
            save_miniature(small, real_model, Path(scratch) / "model")
        yield from _on_ranks(small, Path(launchers.all_gather(scratch)[0]), node, launchers, seconds)


def _worst_of_nodes(by_node: tuple[dict[str, Any], ...]) -> Finding:
    findings = [Finding(**fields) for fields in by_node]
    finding = worst(findings)
    if len(findings) == 1:
        return finding
    return replace(finding, message=f"Node {findings.index(finding)}: {finding.message}")


def _on_ranks(config: Config, scratch: Path, node: Node, launchers: Launchers, seconds: float) -> Iterator[Finding]:
    model = scratch / "model"
    if not all(seen := launchers.all_gather(model.exists())):
        message = f"Node {seen.index(False)} does not see {scratch.parent}."
        yield from (Finding(name, message, fix="Put output_dir on a shared file system.") for name in CHECKS)
        return
    findings: list[Finding] = []
    while (known := len(findings)) < len(CHECKS):
        folder = RunFolder(scratch / f"from-check-{known}")
        if node.is_main:
            folder.path.mkdir()
        failures = launchers.all_gather(_run_ranks(config, folder, model, node.for_job(1 + known), findings, seconds))
        progress = folder.path / PROGRESS
        completed = launchers.all_gather(json.loads(progress.read_bytes()) if progress.exists() else [])[0]
        findings += [Finding(**fields) for fields in completed]
        if len(findings) < len(CHECKS):
            name, error = list(CHECKS)[len(findings)], _root_cause(failures)
            findings.append(Finding(name, _hang(folder, seconds) or error.cause, fix=error.fix or CHECKS[name].fix))
        yield from findings[known:]


def _root_cause(failures: list[str | None]) -> BenchmarkError:
    errors = [error_from_json(failure) for failure in failures if failure]
    return min(errors, key=lambda error: isinstance(error, LostPeer), default=RunFailed("The ranks ended early."))


def _run_ranks(
    config: Config, folder: RunFolder, model: Path, node: Node, earlier: list[Finding], seconds: float
) -> str | None:
    """Run the remaining checks. Return the error that ended the ranks as JSON, if one did."""
    try:
        run_job(TASK, config, folder, model, node, earlier, seconds)
    except Interrupted:
        raise
    except BenchmarkError as error:
        if error.details:
            print(error, file=sys.stderr)
        return error_to_json(error)
    return None


def _hang(folder: RunFolder, seconds: float) -> str | None:
    stacks = [path for path in sorted(folder.path.glob("stuck_rank_*.txt")) if path.stat().st_size]
    for path in stacks[:8]:
        print(f"{path.stem.replace('_', ' ').capitalize()}: {path.read_text()}", file=sys.stderr)
    return f"It did not finish in {seconds:g} s (--seconds). The ranks' stacks are on stderr." if stacks else None
