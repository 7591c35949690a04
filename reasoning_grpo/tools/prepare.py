"""Fetch a benchmark's model ahead of a run, and verify its prepared problems."""

from pathlib import Path
from typing import NamedTuple

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import locate_data
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.runtime.launch.inputs import require_sources


class DataCheck(NamedTuple):
    data: PreparedData | None  # None if the problems are missing or damaged
    passed: bool
    message: str


def prepare_model(config: Config, model_only: bool) -> Path:
    """Download and check the model, and return its folder. A wrong data path is reported before the download."""
    if not model_only:
        require_sources(config)
    model_folder = fetch_model(config.model)
    from reasoning_grpo.models.tokens import Tokens
    from reasoning_grpo.models.weight_files import require_whole_model  # both are slow to import

    require_whole_model(model_folder)
    if model_only:
        Tokens(model_folder, config)  # refuses a broken tokenizer or template, as preparing the data would
    return model_folder


def verify_data(config: Config) -> DataCheck:
    """Hash the prepared problems again, and compare them with their manifest and with the benchmark's pins."""
    data = locate_data(config, fetch_model(config.model))
    if not data.exists:
        message = "These problems are not prepared. Run `reasoning-grpo prepare` with the same arguments."
        return DataCheck(None, False, message)
    try:
        data.require_intact()
    except BadInput as failure:
        return DataCheck(None, False, str(failure))

    mismatches = data.pin_mismatches(config.data)
    if mismatches and config.division == "closed":
        return DataCheck(data, False, "\n".join(mismatches))
    if mismatches:
        message = "intact. These are not the benchmark's pinned problems, which the open division allows."
    elif config.data.train_sha256 and config.data.eval_sha256:
        message = "intact, and the hashes are those that the benchmark pins."
    else:
        message = "intact. The benchmark pins no hash to compare with."
    return DataCheck(data, True, message)
