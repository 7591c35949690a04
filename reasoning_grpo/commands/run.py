"""`run`: get everything ready off the clock, start the ranks, and report how the run went."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from reasoning_grpo.commands.data import describe_data
from reasoning_grpo.compliance.check import check_log
from reasoning_grpo.compliance.run_sets import RunSet
from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.errors import BadInput, BenchmarkError
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.inputs import RUN, Inputs, launch, ready_inputs, require_shared_folder, resolved
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.runs.console import kept_console
from reasoning_grpo.runs.events import EventLog
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.log import Log, read_log
from reasoning_grpo.runs.versions import write_versions

DROP_CACHES = Path("/proc/sys/vm/drop_caches")


def run(config: Config, config_filename: str, node: Node) -> int:
    require_shared_folder(config)
    if node.number:
        return assist(config, node)
    if config.output_dir:
        existing = RunFolder.at(config.output_dir)
        if config.resume and existing.is_set_up:
            with existing.claimed():
                return _resume(config, config_filename, existing, node)
        existing.require_unused(config.resume)

    inputs = ready_inputs(config, for_training=True)
    folder = RunFolder.create(config.output_dir, config.benchmark)
    with folder.claimed():
        folder.require_unused(config.resume)  # another run may have taken it meanwhile
        if config.resume:
            print(f"There is no run to resume in {folder.path}, so a new one starts.")
        folder.log.touch()
        # With its own copy of the problems, a run can be audited and resumed anywhere.
        shutil.copytree(inputs.data.folder, folder.data.folder, dirs_exist_ok=True)
        return _train(resolved(config), config_filename, folder, inputs.model_folder, node)


def assist(config: Config, node: Node) -> int:
    """The part of every node but the first, which sets up the folder before it meets them."""
    folder = RunFolder.at(config.output_dir or "")
    if not (config.resume and resuming.finished_log(config, folder)):
        from reasoning_grpo.launch.host import require_host  # imports torch

        require_host(config.system)
        inputs = Inputs(fetch_model(config.model), folder.data)
        with kept_console(folder, node.number):
            _clear_caches(config)
            launch(RUN, config, folder, inputs, node)
    return 0


def _resume(config: Config, config_filename: str, folder: RunFolder, node: Node) -> int:
    earlier = resuming.earlier_config(folder)
    repeated = resolved(changed(config, {"seed": earlier.seed}) if config.seed is None else config)
    resuming.require_same_recipe(repeated, earlier, folder)
    inputs = ready_inputs(config, for_training=True)
    resuming.require_same_data(inputs.data, folder)
    folder.data.require_intact()
    if log := resuming.finished_log(config, folder):
        print("The run has already finished.")
        return _conclude(log, folder)
    step = resuming.wind_back(config, folder)
    print(f"Resuming after step {step}." if step else "The run has no checkpoint, so it starts again with its seed.")
    return _train(repeated, config_filename, folder, inputs.model_folder, node, resumed_from=step)


def _train(
    config: Config, filename: str, folder: RunFolder, model_folder: Path, node: Node, resumed_from: int | None = None
) -> int:
    save_config(config, folder.config)
    write_versions(folder.versions)
    with kept_console(folder):
        return _timed_run(config, filename, folder, model_folder, node, resumed_from)


def _timed_run(
    config: Config, filename: str, folder: RunFolder, model_folder: Path, node: Node, resumed_from: int | None
) -> int:
    provisional = " (provisional)" if config.eval.provisional else ""
    print(
        f"{config.benchmark}, {config.division} division, seed {config.seed}, "
        f"target {config.eval.target:g}{provisional}"
    )
    print(describe_data(folder.data, hashes=False), flush=True)

    events = EventLog(folder.log)
    events.point("cache_clear", _clear_caches(config))
    events.start("init")
    events.describe_run(config, filename)
    events.point("dropped_rows", folder.data.manifest()["dropped"])
    if resumed_from is not None:
        events.point("resumed_from_step", resumed_from)
    try:
        launch(RUN, config, folder, Inputs(model_folder, folder.data), node)
    except BenchmarkError as error:
        # With the disk full the log stays without an end, which no check accepts.
        with suppress(OSError):
            _log_abort(folder, events, error)
            _write_report(read_log(folder.log), folder)
        raise type(error)(f"{error}\nRun folder: {folder.path}") from error
    return _conclude(read_log(folder.log), folder)


def _conclude(log: Log, folder: RunFolder) -> int:
    print(f"Result: {log.outcome()}\n{check_log(log).describe()}\nRun folder: {folder.path}")
    _write_report(log, folder)
    print(f"Report: {folder.report}", flush=True)
    return 0 if log.succeeded else 1


def _write_report(log: Log, folder: RunFolder) -> None:
    from reasoning_grpo.report.page import write_report  # slow to import

    write_report([RunSet([log], None)], folder.report)


def _clear_caches(config: Config) -> bool:
    if os.environ.get("CLEAR_CACHES") != "1":
        return False
    flushed = flush_caches()
    if not flushed and config.system.nodes > 1:  # the first node logs one value for them all
        raise BadInput("On several nodes, CLEAR_CACHES=1 must succeed on each. Run as root, or leave it out.")
    return flushed


def flush_caches() -> bool:
    try:
        with DROP_CACHES.open("w") as control:
            os.sync()
            control.write("3")
    except OSError as error:
        print(
            f"CLEAR_CACHES=1, but the caches could not be flushed ({error.strerror}), so the log says "
            "cache_clear=false. Flushing needs root and, in a container, --privileged.",
            file=sys.stderr,
        )
        return False
    return True


def _log_abort(folder: RunFolder, events: EventLog, error: BenchmarkError) -> None:
    log = read_log(folder.log)
    if log.first("run_start") and not log.first("run_stop"):
        events.stop("run", status="aborted", reason=str(error).partition("\n")[0])
