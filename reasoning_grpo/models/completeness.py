"""Whether a model's files hold the model that its config describes, so that every command loads the same one."""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open

from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import TRAINABLE, fp8_block, has_random_weights, model_settings, weight_files
from reasoning_grpo.models.weights import checkpoint_tensors, empty_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def require_whole_model(folder: Path) -> None:
    """Other architectures and other quantisations name their tensors in many ways, so their engine judges them."""
    settings = model_settings(folder)
    unknown_names = settings.get("quantization_config") and not fp8_block(folder)
    if settings.get("model_type") not in TRAINABLE or unknown_names or has_random_weights(folder):
        return
    model = empty_model(folder)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict
        for name, expected in checkpoint_tensors(model).items():
            if name not in file_of:
                fix = (
                    "Give a model with a language head, or set tie_word_embeddings"
                    if name == HEAD
                    else "Download them again"
                )
                raise BadInput(f"model.name: the weights in {folder} lack {name}. {fix}.")
            if (shape := file_of[name].get_slice(name).get_shape()) != list(expected.shape):
                raise BadInput(
                    f"model.name: {name} in {folder} has the shape {shape}, where config.json gives "
                    f"{list(expected.shape)}. Use the config that belongs to these weights."
                )
        stored_twice = model.config.tie_word_embeddings and HEAD in file_of
        if stored_twice and not torch.equal(*(file_of[name].get_tensor(name).float() for name in (EMBEDDING, HEAD))):
            raise BadInput(
                f"model.name: {folder / 'config.json'} ties the head to the embedding, but the weights hold another "
                f"{HEAD}. Set tie_word_embeddings to false there, or remove that tensor."
            )
