"""Check the host, and fetch and check the model. `bench` needs no other input, so this imports no data or verifier."""

from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.models.files import fetch_model, fetch_model_config, require_room, require_trainable
from reasoning_grpo.models.pins import require_named_model


def ready_model(config: Config, for_training: bool, needs_weights: bool = True) -> Path:
    # No earlier refusal waits for torch, and none of these for a download.
    from reasoning_grpo.runtime.launch.host import require_host
    from reasoning_grpo.runtime.launch.sizing import require_possible_layout

    require_host(config.system)
    model_folder = fetch_model(config.model) if needs_weights else fetch_model_config(config.model)
    if needs_weights and config.division == "closed":
        require_named_model(config.model, model_folder)
    if for_training:
        require_trainable(model_folder, config.max_sequence_length)
    require_room(model_folder, config.max_sequence_length)
    require_possible_layout(config.system, model_folder)
    return model_folder
