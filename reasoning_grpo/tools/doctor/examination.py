"""Runs every check. When one takes the ranks down, new ranks go on with the rest."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BenchmarkError, Interrupted, LostPeer, RunFailed, error_from_json, error_to_json
from reasoning_grpo.models.files import local_model_config, require_trainable
from reasoning_grpo.runtime.launch.jobs import run_job
from reasoning_grpo.runtime.launch.launchers import Launchers
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.tools.doctor.checks import CHECKS, Row, worst
from reasoning_grpo.tools.doctor.host_checks import HostChecks
from reasoning_grpo.tools.doctor.miniature import miniature_config, save_miniature
from reasoning_grpo.tools.doctor.rank_checks import PROGRESS

TASK = "reasoning_grpo.tools.doctor.rank_checks:run_checks"
LEAST_SECONDS_TO_MEET = 120


def examine(config: Config, node: Node, seconds: float) -> Iterator[Row]:
    """Every node gets the same rows."""
    if real_model := local_model_config(config.model):
        require_trainable(real_model, config.max_sequence_length)
    small = miniature_config(config, real_model, seconds)
    launchers = node.launchers
    own = list(map(asdict, HostChecks(config, real_model).rows(seconds)))
    try:
        hosts = [
            _worst(rows) for rows in zip(*launchers.all_gather(own, max(seconds, LEAST_SECONDS_TO_MEET)), strict=True)
        ]
    except RunFailed as error:
        hosts = [*(Row(**row) for row in own), Row("nodes", "failed", str(error), "Start it on every node.")]
    yield from hosts
    if lacking := [row.name for row in hosts if row.status == "failed" and row.name in ("devices", "nodes")]:
        yield from (Row(name, "skipped", "The ranks cannot start.", f"Mend the {lacking[0]} first.") for name in CHECKS)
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


def _worst(by_node: tuple[dict, ...]) -> Row:
    rows = [Row(**row) for row in by_node]
    row = worst(rows)
    return replace(row, detail=f"Node {rows.index(row)}: {row.detail}") if len(rows) > 1 else row


def _on_ranks(config: Config, scratch: Path, node: Node, launchers: Launchers, seconds: float) -> Iterator[Row]:
    if not all(seen := launchers.all_gather((scratch / "model").exists())):
        detail = f"Node {seen.index(False)} does not see {scratch.parent}."
        yield from (Row(name, "failed", detail, "Put output_dir on a shared file system.") for name in CHECKS)
        return
    rows: list[Row] = []
    while (known := len(rows)) < len(CHECKS):
        folder = RunFolder(scratch / f"from-check-{known}")
        if node.is_main:
            folder.path.mkdir()
        failures = launchers.all_gather(
            _failure(config, folder, scratch / "model", node.for_job(1 + known), rows, seconds)
        )
        progress = folder.path / PROGRESS
        passed = launchers.all_gather(json.loads(progress.read_bytes()) if progress.exists() else [])[0]
        rows += [Row(**row) for row in passed]
        if len(rows) < len(CHECKS):
            name, errors = list(CHECKS)[len(rows)], [error_from_json(failure) for failure in failures if failure]
            error = min(errors, key=lambda one: isinstance(one, LostPeer), default=RunFailed("The ranks ended early."))
            rows.append(Row(name, "failed", _hang(folder, seconds) or error.cause, error.fix or CHECKS[name].fix))
        yield from rows[known:]


def _failure(config: Config, folder: RunFolder, model: Path, node: Node, rows: list[Row], seconds: float) -> str | None:
    try:
        run_job(TASK, config, folder, model, node, rows, seconds)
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
