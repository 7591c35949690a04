"""Read a model's safetensors files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.families import FAMILIES
from reasoning_grpo.models.folders import fp8_block, is_quantised, model_settings, weight_files
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import Rows, checkpoint_tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ReadRows = Callable[[Path, Iterable[Rows]], None]


@contextmanager
def open_weights(folder: Path) -> Iterator[dict[str, Any]]:
    """Open all of a model's files, and map each tensor's name to the file that holds it."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        yield {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict


def read_rows(folder: Path, parts: Iterable[Rows]) -> None:
    """Fill each part, without reading the rest. Block-FP8 weights are scaled as they are read."""
    block = fp8_block(folder)
    with open_weights(folder) as file_of:
        for name, view, first_row in parts:
            if name not in file_of:
                raise _lacking(folder, name)
            if view.numel():
                view.copy_(file_of[name].get_slice(name)[first_row : first_row + len(view)])
                if block and (scale := f"{name}_scale_inv") in file_of:
                    _apply_scales(view, file_of[scale].get_tensor(scale), block, first_row)


def require_whole_model(folder: Path) -> None:
    """Check that the files hold the model that the config describes, so that every command loads the same model."""
    if model_settings(folder).get("model_type") not in FAMILIES or (is_quantised(folder) and not fp8_block(folder)):
        return  # these name their tensors in many ways, so their engine checks them
    model = model_shape(folder).model
    with open_weights(folder) as file_of:
        for name, expected in checkpoint_tensors(model).items():
            if name not in file_of:
                raise _lacking(folder, name)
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


def _lacking(folder: Path, name: str) -> BadInput:
    fix = "Give a model with a language head, or set tie_word_embeddings." if name == HEAD else "Download them again."
    return BadInput(f"model.name: the weights in {folder} lack {name}.", fix, key="model.name")


def _apply_scales(rows: Tensor, scales: Tensor, block: list[int], first_row: int) -> None:
    row_blocks = torch.arange(first_row, first_row + len(rows)) // block[0]
    rows *= scales[row_blocks][:, torch.arange(rows.shape[1]) // block[1]].to(rows.device)
