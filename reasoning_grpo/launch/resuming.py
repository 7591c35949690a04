"""Deciding whether a run's folder may be resumed, and winding its records back to the checkpoint."""

from itertools import count, islice
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.config.loading import build_config
from reasoning_grpo.config.schema import RECIPE_KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.data.prepared import SPLITS, PreparedData
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runs.checkpoints import Manifest, read_manifest
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.log import Log, read_log
from reasoning_grpo.whole_files import write_whole


def newest_manifest(folder: RunFolder) -> Manifest | None:
    published = folder.checkpoints.published()
    return read_manifest(published[-1]) if published else None


def earlier_config(folder: RunFolder) -> Config:
    manifest = newest_manifest(folder)
    return build_config(manifest.config if manifest else read_yaml_values(folder.config))


def require_same_recipe(config: Config, earlier: Config, folder: RunFolder) -> None:
    changes = [
        f"{name} was {earlier.value(name)!r}, and is now {config.value(name)!r}."
        for name in RECIPE_KEYS
        if config.value(name) != earlier.value(name)
    ]
    if changes:
        raise _refusal(folder, "recipe", changes)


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


def finished_log(config: Config, folder: RunFolder) -> Log | None:
    """The run's log, if nothing is left to do."""
    if not folder.log.exists():
        return None
    log, manifest = read_log(folder.log), newest_manifest(folder)
    stop = log.first("run_stop")
    last_step: Any = stop and stop.metadata.get("step")  # a fault logs none
    saved = not log.value("system.checkpoint_every") or (manifest and manifest.progress.step == last_step)
    return log if last_step and saved and (log.succeeded or last_step >= config.max_steps) else None


def wind_back(config: Config, folder: RunFolder) -> int:
    """Remove the records that the run will write again, and set its log aside. Returns the checkpoint's step."""
    manifest = newest_manifest(folder)
    step = manifest.progress.step if manifest else 0
    if step >= config.max_steps:
        raise BadInput(f"The checkpoint is of step {step}, and max_steps is {config.max_steps}. Raise max_steps.")
    if folder.log.exists():
        folder.log.rename(next(path for path in map(folder.earlier_log, count(1)) if not path.exists()))
    folder.checkpoints.clear_unfinished()
    if folder.metrics.exists():
        with folder.metrics.open(encoding="utf-8") as lines:
            write_whole(folder.metrics, "".join(islice(lines, step)))
    for path in [*folder.path.glob("*/step_*.jsonl"), *folder.path.glob("*/step_*.json")]:
        if int(path.stem.removeprefix("step_")) > step:
            path.unlink()
    return step


def _refusal(folder: RunFolder, what: str, changes: list[str]) -> BadInput:
    fix = "Undo that, or start a new run in another output_dir."
    return BadInput("\n".join([f"Cannot resume {folder.path}: the {what} changed.", *changes, fix]))
