"""Decide whether a run's folder may be resumed, and get it ready."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.config.definitions import build_config
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.config.schema import RECIPE_KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.data.prepared import SPLITS, PreparedData
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.checkpoints import DamagedCheckpoint, Manifest
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Log, read_log


def newest_manifest(folder: RunFolder) -> Manifest | None:
    return next((manifest for _, manifest in folder.checkpoints.readable()), None)


def earlier_config(folder: RunFolder) -> Config:
    manifest = newest_manifest(folder)
    return build_config(manifest.config if manifest else read_yaml_values(folder.config))


def first_rules(folder: RunFolder) -> int:
    """Return the version of the rules under which the run was begun."""
    logs = (read_log(path) for path in (*folder.earlier_logs(), folder.log) if path.exists())
    return next((log.rules_version for log in logs if log.is_ours), None) or RULES_VERSION


def require_same_recipe(config: Config, earlier: Config, folder: RunFolder) -> None:
    changes = [
        f"{name} was {earlier.value(name)!r}, and is now {config.value(name)!r}."
        for name in RECIPE_KEYS
        if config.value(name) != earlier.value(name)
    ]
    if changes:
        raise _refusal(folder, "recipe", changes)


def require_same_trainer(config: Config, folder: RunFolder) -> None:
    """Refuse another trainer, since a checkpoint is in its trainer's own format."""
    if newest_manifest(folder) and (earlier := earlier_config(folder).system.trainer) != config.system.trainer:
        raise _refusal(folder, "trainer", [f"system.trainer was {earlier!r}, and is now {config.system.trainer!r}."])


def require_same_data(data: PreparedData, folder: RunFolder) -> None:
    then, now = folder.data.manifest(), data.manifest()
    changes = [
        f"data.{split} had SHA-256 {then[split]['sha256']}, and now has {now[split]['sha256']}."
        for split in SPLITS
        if then[split]["sha256"] != now[split]["sha256"]
    ]
    if changes and then.get("verifier_version", 1) != now["verifier_version"]:
        print("Note: this release would prepare other problems. The run goes on with its own copy of them.")
    elif changes:
        raise _refusal(folder, "data", changes)


def last_step(log: Log) -> int | None:
    """Return the step at which the run ended, or None if a fault ended it."""
    stop = log.first("run_stop")
    return stop.metadata.get("step") if stop else None


def has_finished(folder: RunFolder) -> bool:
    return folder.log.exists() and bool(last_step(read_log(folder.log)))


def finished_log(config: Config, folder: RunFolder) -> Log | None:
    """Return the run's log, if no step is left to do."""
    if not folder.log.exists():
        return None
    log = read_log(folder.log)
    return log if (step := last_step(log)) and (log.succeeded or step >= config.max_steps) else None


def lacks_last_checkpoint(config: Config, log: Log, folder: RunFolder) -> bool:
    manifest = newest_manifest(folder)
    was_due = log.value("system.checkpoint_every") or log.value("system.checkpoint_last")
    return bool(was_due and config.system.keeps_weights) and not (manifest and manifest.progress.step == last_step(log))


def set_log_aside(config: Config, folder: RunFolder) -> None:
    """Keep the log as attempt_N.txt. Rank 0 drops the records to be rewritten once it has loaded a checkpoint."""
    manifest = newest_manifest(folder)
    if not manifest and (published := folder.checkpoints.published()):
        raise DamagedCheckpoint.at(published[-1])
    if manifest and (step := manifest.progress.step) >= config.max_steps:
        raise BadInput(f"The checkpoint is of step {step}, and max_steps is {config.max_steps}. Raise max_steps.")
    folder.log.touch()
    folder.log.rename(folder.earlier_log(len(folder.earlier_logs()) + 1))
    folder.checkpoints.clear_unfinished()


def rerun_folder(folder: RunFolder) -> RunFolder:
    return RunFolder(folder.path / ".rerun")


@contextmanager
def rerun(folder: RunFolder) -> Iterator[RunFolder]:
    """Create a folder in which a finished run's last steps are repeated, for their checkpoint alone."""
    again = rerun_folder(folder)
    shutil.rmtree(again.path, ignore_errors=True)
    again.path.mkdir()
    try:
        folder.checkpoints.path.mkdir(exist_ok=True)
        folder.checkpoints.clear_unfinished()
        for shared in (folder.data.folder, folder.checkpoints.path):
            (again.path / shared.name).symlink_to(Path("..", shared.name))
        yield again
    finally:
        shutil.rmtree(again.path)


def _refusal(folder: RunFolder, what: str, changes: list[str]) -> BadInput:
    fix = "Undo that, or start a new run in another output_dir."
    return BadInput("\n".join([f"Cannot resume {folder.path}: the {what} changed.", *changes, fix]))
