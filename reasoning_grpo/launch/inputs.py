"""Get a job's inputs ready: check them, cheapest first, and clear them from the file caches."""

import os
import secrets
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import locate_data, prepare_data
from reasoning_grpo.data.prepared import SPLITS, PreparedData
from reasoning_grpo.data.sources import local_file
from reasoning_grpo.environments.classes import import_environment, tool_schemas
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.models.folders import require_room
from reasoning_grpo.verifier.rewards import import_reward

RUN, EVALUATE = "reasoning_grpo.launch.tasks:run", "reasoning_grpo.launch.tasks:evaluate"
DROP_CACHES = Path("/proc/sys/vm/drop_caches")
Method = Literal["drop_caches", "evict_inputs"]


@dataclass(frozen=True)
class Inputs:
    model_folder: Path
    data: PreparedData


def require_sources(config: Config) -> None:
    """Refuse a wrong path at once, before any download."""
    for source in filter(None, (config.data.train, config.data.eval)):
        local_file(source)


def ready_data(config: Config, model_folder: Path, afresh: bool = False) -> PreparedData:
    require_room(model_folder, config.max_sequence_length)
    data = locate_data(config, model_folder)
    if afresh or not data.exists:
        prepare_data(config, model_folder, data)
    else:
        data.require_intact()
    if config.division == "closed" and (mismatches := data.pin_mismatches(config.data)):
        raise BadInput("\n".join([*mismatches, "Give the benchmark's own data, or add division=open."]))
    return data


def ready_inputs(config: Config, for_training: bool) -> Inputs:
    require_sources(config)
    if config.verifier.reward:
        import_reward(config.verifier.reward)
    if (name := config.environment.name) and import_environment(name).gives_reward and config.verifier.reward:
        cause = f"verifier.reward: the environment {name} gives its own reward, through `get_reward`."
        raise BadInput(cause, "Set verifier.reward=null, or remove that method.", key="verifier.reward")
    from reasoning_grpo.launch.host import ready_model  # no earlier refusal waits for torch

    model_folder = ready_model(config, for_training)
    if name:
        _require_usable_template(config, model_folder)
    return Inputs(model_folder, ready_data(config, model_folder))


def _require_usable_template(config: Config, model_folder: Path) -> None:
    from reasoning_grpo.models.replies import ReplyFormat  # both are slow to import
    from reasoning_grpo.models.tokens import Tokens

    ReplyFormat(Tokens(model_folder, config, tool_schemas(config.environment.name)))


def resolved(config: Config) -> Config:
    """Choose the seed and make the paths absolute, so that the config repeats the run from any folder."""
    values = config.model_dump()
    values["output_dir"], values["resume"] = None, False
    if config.seed is None:
        values["seed"] = secrets.randbits(31)
    for split in SPLITS:
        if values["data"][split] and (path := local_file(values["data"][split])):
            values["data"][split] = str(path)
    if (model := user_path(config.model.name)).is_dir() and config.division == "open":
        values["model"]["name"] = str(model.absolute())
    return Config.model_validate(values)


def clear_caches(inputs: Iterable[Path], nodes: int, is_required: bool) -> Method | None:
    """Flush the host's caches if CLEAR_CACHES=1 asks for it, or else evict the input folders' files if required.

    Return the method that succeeded.
    """
    if os.environ.get("CLEAR_CACHES") == "1":
        if flush_caches():
            return "drop_caches"
        if nodes > 1:  # node 0 logs one method for them all
            raise BadInput(
                "On several nodes, CLEAR_CACHES=1 must succeed on each.",
                "Run as root, or leave it out: a submission then evicts only its own input files.",
            )
    elif not is_required:
        return None
    if not can_evict():
        print("This operating system cannot evict files, so the log says cache_clear=false.", file=sys.stderr)
        return None
    for path in (path for folder in inputs for path in folder.iterdir() if path.is_file()):
        _evict(path)
    return "evict_inputs"


def flush_caches() -> bool:
    try:
        with DROP_CACHES.open("w") as control:
            os.sync()
            control.write("3")
    except OSError as error:
        print(
            f"Note: the host's caches could not be flushed ({error.strerror}). That needs root and, in a container, "
            "--privileged. Only this run's own input files can be evicted.",
            file=sys.stderr,
        )
        return False
    return True


def can_evict() -> bool:
    return hasattr(os, "posix_fadvise")


def _evict(path: Path) -> None:
    """Drop a file from the page cache, which anyone who can read it may do."""
    if not os.access(path, os.R_OK):  # so the run does not read it either
        return
    with path.open("rb") as file:
        with suppress(OSError):  # a read-only file system may refuse, and has no dirty pages
            os.fsync(file.fileno())  # dirty pages would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
