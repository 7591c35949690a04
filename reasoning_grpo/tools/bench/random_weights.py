"""Random weights for a model of which only the config exists, so that nothing is downloaded."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weight_files import ReadRows, read_rows
from reasoning_grpo.models.weights import Rows, checkpoint_tensors, plain_config


@contextmanager
def initial_weights(model_folder: Path, are_random: bool) -> Iterator[tuple[Path, ReadRows]]:
    """Yield the ranks' model folder and the reader of its weights. With random ones, it holds only the config."""
    if not are_random:
        yield model_folder, read_rows
        return
    settings = plain_config(model_folder)
    settings.update({"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings.model_type]]})
    with tempfile.TemporaryDirectory() as scratch:
        settings.save_pretrained(scratch)
        yield Path(scratch), draw_rows


def draw_rows(folder: Path, parts: Iterable[Rows]) -> None:
    """Fill rows as `read_rows` does. Each matrix is drawn whole, so the weights do not depend on the sharding."""
    shape = model_shape(folder)
    wholes = checkpoint_tensors(shape.model)
    for name, view, first_row in parts:
        if view.ndim == 1:
            view.fill_(0 if name.endswith("bias") else 1)
        else:
            generator = torch.Generator(view.device).manual_seed(derive_seed("weights", name))
            drawn = view.new_empty(wholes[name].shape).normal_(0, shape.config.initializer_range, generator=generator)
            view.copy_(drawn[first_row : first_row + len(view)])
