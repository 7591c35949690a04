"""Make one run: get everything ready off the clock, and start or resume the ranks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.algorithm.seeds import SeedPlan
from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.config.closed import as_begun, require_closed_ranges
from reasoning_grpo.data.preparation import describe_data
from reasoning_grpo.errors import BenchmarkError, Interrupted
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.inputs import RUN, clear_caches, ready_inputs, resolved
from reasoning_grpo.launch.jobs import named_in_errors, run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.folders import fetch_model, model_sha256, require_named_model
from reasoning_grpo.output.console import kept_console
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Log, read_log
from reasoning_grpo.output.mllog import EventLog
from reasoning_grpo.output.source import source_of, source_sha256

Conclude = Callable[[Log, RunFolder], None]  # called on node 0 once the log has ended, even if a fault ended it


@dataclass(frozen=True)
class InSeries:
    """What a run of a submission or a calibration logs about its place in that series."""

    interrupted_attempts: int = 0
    seed_plan: SeedPlan | None = None  # known only to node 0
    clears_caches: bool = False


ALONE = InSeries()


def run(config: Config, config_filename: str, node: Node, conclude: Conclude, series: InSeries = ALONE) -> Log | None:
    """Return the run's log on node 0, and None on the other nodes."""
    if not node.is_main:
        _join_run(config, node, series)
        return None
    if config.output_dir:
        existing = RunFolder.at(config.output_dir)
        if config.resume and existing.is_set_up:
            with existing.claimed():
                return _resume(config, config_filename, existing, node, conclude)
        existing.require_unused(config.resume)

    require_closed_ranges(config)
    inputs = ready_inputs(config, for_training=True)
    folder = RunFolder.create(config.output_dir, config.benchmark)
    with folder.claimed():
        folder.require_unused(config.resume)  # another run may have taken it meanwhile
        if config.resume:
            print(f"There is no run to resume in {folder.path}, so a new one starts.")
        folder.log.touch()
        # With its own copy of the problems, a run can be audited and resumed anywhere.
        inputs.data.copy_to(folder.data)
        return _train(resolved(config), config_filename, folder, inputs.model_folder, node, conclude, series)


def _join_run(config: Config, node: Node, series: InSeries) -> None:
    """Start the ranks of a node other than 0. Node 0 sets up the folder before it meets them."""
    from reasoning_grpo.launch.host import require_host  # imports torch

    folder = RunFolder.at(config.output_dir or "")
    log = resuming.finished_log(config, folder) if config.resume else None
    if log and not resuming.lacks_last_checkpoint(config, log, folder):
        return
    require_host(config.system)
    model_folder = fetch_model(config.model)
    if config.division == "closed":
        require_named_model(config.model, model_folder)
    with kept_console(config, folder, node.number), _sparing_the_result(folder):
        clear_caches([model_folder], config.system.nodes, series.clears_caches)  # only node 0 reads the problems
        run_job(RUN, config, resuming.rerun_folder(folder) if log else folder, model_folder, node, is_metered=not log)


def _resume(config: Config, config_filename: str, folder: RunFolder, node: Node, conclude: Conclude) -> Log:
    earlier = resuming.earlier_config(folder)
    config = as_begun(config, earlier, resuming.first_rules(folder))
    repeated = resolved(changed(config, {"seed": earlier.seed}) if config.seed is None else config)
    resuming.require_same_recipe(repeated, earlier, folder)
    resuming.require_same_trainer(config, folder)
    inputs = ready_inputs(config, for_training=True)
    resuming.require_same_data(inputs.data, folder)
    folder.data.require_intact()
    if not (log := resuming.finished_log(config, folder)):
        resuming.set_log_aside(config, folder)
        return _train(repeated, config_filename, folder, inputs.model_folder, node, conclude)
    print("The run has already finished.", flush=True)
    if resuming.lacks_last_checkpoint(config, log, folder):
        print("Its last checkpoint is missing, so the steps before it are made again. The log stays.", flush=True)
        again = changed(repeated, {"max_steps": resuming.last_step(log), "system.trackers": ()})
        with kept_console(config, folder), _sparing_the_result(folder), resuming.rerun(folder) as scratch:
            run_job(RUN, again, scratch, inputs.model_folder, node)
    conclude(log, folder)
    return log


def _train(
    config: Config,
    filename: str,
    folder: RunFolder,
    model_folder: Path,
    node: Node,
    conclude: Conclude,
    series: InSeries = ALONE,
) -> Log:
    # A large model takes minutes to hash, and reading it would fill the caches that are about to be cleared.
    source, model = source_sha256(source_of(config)), model_sha256(model_folder)
    folder.energy.unlink(missing_ok=True)  # that of an earlier attempt
    save_config(config, folder.config)  # from here on the folder holds a run, and can be resumed
    with kept_console(config, folder), named_in_errors(folder):
        _introduce(config, folder, series)
        events = EventLog(folder.log)
        method = clear_caches([model_folder, folder.data.folder], config.system.nodes, series.clears_caches)
        events.point("cache_clear", bool(method), **({"method": method} if method else {}))
        events.start("init")
        if series.seed_plan:
            events.seed_plan(series.seed_plan)
        events.describe_run(config, filename)
        events.point("model_sha256", model)
        events.point("source_sha256", source)
        events.point("dropped_rows", folder.data.manifest()["dropped"])
        if series.interrupted_attempts:
            events.point("interrupted_attempts", series.interrupted_attempts)
        try:
            with _sparing_the_result(folder):
                run_job(RUN, config, folder, model_folder, node, bool(series.seed_plan), is_metered=True)
        except BenchmarkError as error:
            # With the disk full the log stays without an end, which no check accepts.
            with suppress(OSError):
                _log_abort(folder, events, error)
                conclude(read_log(folder.log), folder)
            raise
        log = read_log(folder.log)
        conclude(log, folder)
        return log


def _introduce(config: Config, folder: RunFolder, series: InSeries) -> None:
    target = f"a fixed budget of {config.max_steps} steps"
    if config.eval.target:
        target = f"target {config.eval.target:g}{' (provisional)' if config.eval.provisional else ''}"
    print(f"{config.benchmark}, {config.division} division, seed {config.seed}, {target}")
    print(describe_data(folder.data, hashes=False), flush=True)
    if not (config.system.keeps_weights or series.seed_plan):
        print("No weights will be kept. To `export` the trained model, add system.checkpoint_last=true.", flush=True)


@contextmanager
def _sparing_the_result(folder: RunFolder) -> Iterator[None]:
    """Turn a failure after run_stop, such as in the last save, into a warning."""
    try:
        yield
    except (BenchmarkError, OSError) as error:
        if isinstance(error, Interrupted) or not resuming.has_finished(folder):
            raise
        print(
            f"Warning: the run had finished, and its result stands. But then: {error}\n"
            "If its last checkpoint is missing, resume=true makes it and keeps the log.",
            file=sys.stderr,
        )


def _log_abort(folder: RunFolder, events: EventLog, error: BenchmarkError) -> None:
    log = read_log(folder.log)
    if log.first("run_start") and not log.first("run_stop"):
        events.stop("run", status="aborted", reason=error.cause)
