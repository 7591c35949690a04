"""Run a task as a job. Every command that starts ranks does it through `run_job`, on each of the job's nodes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config, save_config
from reasoning_grpo.errors import BenchmarkError
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.launch.rank import Call
from reasoning_grpo.output.console import kept_console
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.versions import write_versions


def run_job(
    task: str,
    config: Config,
    folder: RunFolder,
    model_folder: Path,
    node: Node,
    *arguments: Any,
    is_metered: bool = False,
) -> Any:
    """Have every rank call the task, a module:function, with its `RankContext` and these arguments.

    Return rank 0's result on node 0, and None on the other nodes. What the ranks print goes to stderr, unless the
    caller already keeps the console.
    """
    from reasoning_grpo.launch.torchrun import run_ranks  # imports torch

    if node.is_main:  # it meets the other nodes only after this
        save_config(config, folder.config)
        write_versions(folder.versions)
    with kept_console(config, folder, node.number, all_to_stderr=True):
        return run_ranks(Call(task, config, folder, model_folder, arguments, is_metered), node)


def require_new_folder(config: Config, node: Node) -> None:
    """Refuse a used output_dir, before any download."""
    if config.output_dir and node.is_main:
        RunFolder.at(config.output_dir).require_unused()


@contextmanager
def job_folder(config: Config, node: Node, label: str | None = None) -> Iterator[RunFolder]:
    """Create the job's folder: `output_dir`, or else one under results/ with this label, or else a temporary one."""
    if not node.is_main:
        yield RunFolder.at(config.output_dir or "")
    elif config.output_dir or label:
        folder = RunFolder.create(config.output_dir, label or "")
        with folder.claimed():
            folder.require_unused()  # another job may have taken it meanwhile
            with named_in_errors(folder):
                yield folder
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield RunFolder.at(scratch)


@contextmanager
def named_in_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BenchmarkError as error:
        error.add_detail(f"Run folder: {folder.path}")
        raise
