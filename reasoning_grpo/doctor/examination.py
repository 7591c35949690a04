"""Runs every check. When one takes the ranks down, new ranks go on with the rest."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import get_args

from reasoning_grpo.config import Config, save_config
from reasoning_grpo.doctor.host_checks import HostChecks
from reasoning_grpo.doctor.launchers import Launchers
from reasoning_grpo.doctor.miniature import miniature_config, save_miniature
from reasoning_grpo.doctor.rank_checks import FIXES, ORDERS, PROGRESS
from reasoning_grpo.doctor.rows import Row, Status
from reasoning_grpo.errors import BenchmarkError, Interrupted, LostPeer, RunFailed, error_from_json, error_to_json
from reasoning_grpo.launch.console import kept_console
from reasoning_grpo.launch.inputs import Inputs, launch
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.files import local_model_config, require_trainable
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.tuning.fixed_work import save_problems

TASK = "reasoning_grpo.doctor.rank_checks:run_checks"
LEAST_SECONDS_TO_MEET = 120


def examine(config: Config, node: Node, seconds: float) -> Iterator[Row]:
    """Every node gets the same rows."""
    if real_model := local_model_config(config.model):
        require_trainable(real_model)
    small = miniature_config(config, real_model)
    launchers = Launchers(node, config.system.nodes, max(seconds, LEAST_SECONDS_TO_MEET))
    own = list(map(asdict, HostChecks(config, real_model).rows(seconds)))
    try:
        hosts = [_worst(rows) for rows in zip(*launchers.gather(own), strict=True)]
    except RunFailed as error:
        hosts = [*(Row(**row) for row in own), Row("nodes", "failed", str(error), "Start it on every node.")]
    yield from hosts
    if lacking := [row.name for row in hosts if row.status == "failed" and row.name in ("devices", "nodes")]:
        yield from (Row(name, "skipped", "The ranks cannot start.", f"Mend the {lacking[0]} first.") for name in FIXES)
        return

    with ExitStack() as stack:
        scratch = ""
        if not node.number:
            parent = RunFolder.create(config.output_dir, "").path if config.output_dir else None
            scratch = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="doctor-", dir=parent, ignore_cleanup_errors=True)
            )
            save_miniature(small, real_model, Path(scratch) / "model")
        yield from _on_ranks(small, Path(launchers.gather(scratch)[0]), node, launchers, seconds)


def _worst(by_node: tuple[dict, ...]) -> Row:
    number, row = max(enumerate(by_node), key=lambda one: get_args(Status).index(one[1]["status"]))
    return replace(Row(**row), detail=f"Node {number}: {row['detail']}") if len(by_node) > 1 else Row(**row)


def _on_ranks(config: Config, scratch: Path, node: Node, launchers: Launchers, seconds: float) -> Iterator[Row]:
    remaining = list(FIXES)
    for attempt in count(1):
        folder = RunFolder(scratch / f"attempt-{attempt}")
        if not node.number:
            folder.path.mkdir()
            save_problems(folder.data, config)
            (folder.path / ORDERS).write_text(json.dumps({"checks": remaining, "seconds": seconds}))
            save_config(config, folder.config)
        launchers.gather(None)
        if not all(seen := launchers.gather(folder.config.exists())):
            detail = f"Node {seen.index(False)} does not see {scratch.parent}."
            yield from (Row(name, "failed", detail, "Put output_dir on a shared file system.") for name in remaining)
            return
        failures = launchers.gather(
            _failure(config, folder, scratch / "model", replace(node, first_port=node.first_port + attempt))
        )
        progress = folder.path / PROGRESS
        passed = launchers.gather(json.loads(progress.read_bytes()) if progress.exists() else [])[0]
        yield from (Row(**row) for row in passed)
        if not (remaining := remaining[len(passed) :]):
            return
        name = remaining.pop(0)
        errors = [error_from_json(failure) for failure in failures if failure]
        error = min(errors, key=lambda one: isinstance(one, LostPeer), default=RunFailed("The ranks ended early."))
        yield Row(name, "failed", _hang(folder, seconds) or error.cause, FIXES[name])
        if not remaining:
            return


def _failure(config: Config, folder: RunFolder, model: Path, node: Node) -> str | None:
    try:
        with kept_console(folder, node.number, all_to_stderr=True):
            launch(TASK, config, folder, Inputs(model, folder.data), node)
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
