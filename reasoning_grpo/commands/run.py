"""`run`: get everything ready off the clock, start the ranks, and report how the run went."""

import os
import sys
from pathlib import Path

from reasoning_grpo.commands.data import describe_data
from reasoning_grpo.commands.launching import launch, ready_inputs, resolved
from reasoning_grpo.compliance.check import check_log
from reasoning_grpo.compliance.events import EventLog
from reasoning_grpo.compliance.log import read_log
from reasoning_grpo.config import Config, save_config
from reasoning_grpo.errors import BenchmarkError
from reasoning_grpo.run_folder import RunFolder

DROP_CACHES = Path("/proc/sys/vm/drop_caches")


def run(config: Config, config_filename: str) -> int:
    inputs = ready_inputs(config, for_training=True)
    folder = RunFolder.create(config)
    config = resolved(config)
    save_config(config, folder.config)
    provisional = " (provisional)" if config.eval.provisional else ""
    print(
        f"{config.benchmark}, {config.division} division, seed {config.seed}, "
        f"target {config.eval.target:g}{provisional}"
    )
    print(describe_data(inputs.data, hashes=False), flush=True)

    events = EventLog(folder.log)
    events.point("cache_clear", os.environ.get("CLEAR_CACHES") == "1" and flush_caches())
    events.start("init")
    events.describe_run(config, config_filename)
    events.point("dropped_rows", inputs.data.manifest()["dropped"])
    try:
        launch("run", config, folder, inputs)
    except BenchmarkError as error:
        _log_abort(folder, events, error)
        raise type(error)(f"{error}\nRun folder: {folder.path}") from error

    log = read_log(folder.log)
    print(f"Result: {log.outcome()}\n{check_log(log).describe()}\nRun folder: {folder.path}")
    return 0 if log.succeeded else 1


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
    try:
        log = read_log(folder.log)
        if log.first("run_start") and not log.first("run_stop"):
            events.stop("run", status="aborted", reason=str(error).partition("\n")[0])
    except OSError:
        pass  # with the disk full the log stays without an end, which no check accepts
