"""Check what a job needs before its ranks start, cheapest first."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import locate_data, prepare_data
from reasoning_grpo.data.prepared import SPLITS, PreparedData
from reasoning_grpo.data.sources import local_file
from reasoning_grpo.environments.classes import import_environment, tool_schemas
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.models.files import require_room
from reasoning_grpo.runtime.launch.model import ready_model
from reasoning_grpo.verifier.rewards import import_reward

RUN, EVALUATE = "reasoning_grpo.runtime.launch.tasks:run", "reasoning_grpo.runtime.launch.tasks:evaluate"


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
    model_folder = ready_model(config, for_training)
    if name:
        _require_usable_template(config, model_folder)
    return Inputs(model_folder, ready_data(config, model_folder))


def _require_usable_template(config: Config, model_folder: Path) -> None:
    from reasoning_grpo.models.replies import ReplyFormat  # both are slow to import
    from reasoning_grpo.models.tokens import Tokens

    ReplyFormat(Tokens(model_folder, config, tool_schemas(config.environment.name)))


def resolved(config: Config) -> Config:
    """Draw the seed and make the paths absolute, so that the config repeats the run from any folder."""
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
