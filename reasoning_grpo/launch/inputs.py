"""What the commands that start ranks share: checking the inputs, cheapest first, and the start itself."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import locate_data, prepare_data
from reasoning_grpo.data.prepared import SPLITS, PreparedData
from reasoning_grpo.data.sources import local_file
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.files import fetch_model, require_room, require_trainable
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.verifier.rewards import import_reward

RUN, EVALUATE = "reasoning_grpo.launch.tasks:run", "reasoning_grpo.launch.tasks:evaluate"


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
    model_folder = ready_model(config, for_training)
    return Inputs(model_folder, ready_data(config, model_folder))


def ready_model(config: Config, for_training: bool) -> Path:
    # No earlier refusal waits for torch, and none of these for a download.
    from reasoning_grpo.distributed.sizing import choose_layout
    from reasoning_grpo.launch.host import require_host

    require_host(config.system)
    model_folder = fetch_model(config.model)
    if for_training:
        require_trainable(model_folder)
    choose_layout(config.system, model_folder)
    return model_folder


def resolved(config: Config) -> Config:
    """With its seed drawn and its paths absolute, so that it repeats the run from any folder."""
    values = config.model_dump()
    values["output_dir"], values["resume"] = None, False
    if config.seed is None:
        values["seed"] = secrets.randbits(31)
    for split in SPLITS:
        if values["data"][split] and (path := local_file(values["data"][split])):
            values["data"][split] = str(path)
    if (model := Path(config.model.name).expanduser()).is_dir() and config.division == "open":
        values["model"]["name"] = str(model.absolute())
    return Config.model_validate(values)


def launch(task: str, config: Config, folder: RunFolder, inputs: Inputs, node: Node | None = None) -> None:
    """Have each rank call the task, a module:function, with the config that the folder holds."""
    from reasoning_grpo.launch.torchrun import run_ranks

    run_ranks(
        config.system, node or Node(), [task, str(folder.path), str(inputs.model_folder), str(inputs.data.folder)]
    )


def require_shared_folder(config: Config) -> None:
    if config.system.nodes > 1 and not config.output_dir:
        raise BadInput("A job on several nodes needs output_dir, on a file system that they all share.")


def require_one_node(config: Config, command: str) -> None:
    if config.system.nodes > 1:
        raise BadInput(f"`{command}` runs on one node. Set system.nodes=1, and system.ranks to that node's devices.")
