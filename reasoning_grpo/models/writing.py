"""Write a trained model as a Hugging Face folder, one file at a time."""

import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor

from reasoning_grpo.models.folders import STORAGE_SETTINGS, weight_files
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weight_files import open_weights
from reasoning_grpo.models.weights import WeightStream, buckets, buffer_names, checkpoint_views

PORTABLE_WEIGHTS = "portable_weights"  # in the last checkpoint of a custom trainer
FILE_BYTES = 4 * 2**30
COPIED = ["*token*.json", "*.jinja", "*.model", "vocab.*", "merges.txt", "generation_config.json"]


def export_model(weights: WeightStream, initial_model: Path, destination: Path, dtype: str) -> None:
    buffers = buffer_names(model_shape(initial_model).model)
    write_weights(_converted(weights, getattr(torch, dtype), buffers), destination)
    copy_description(initial_model, destination, dtype)


def copy_description(initial_model: Path, destination: Path, dtype: str) -> None:
    """Copy all of a model but its weights: the architecture, the tokenizer and the stop tokens."""
    for path in (path for pattern in COPIED for path in initial_model.glob(pattern)):
        shutil.copyfile(path, destination / path.name)
    settings = json.loads((initial_model / "config.json").read_bytes())
    for key in (*STORAGE_SETTINGS, "torch_dtype"):
        settings.pop(key, None)
    (destination / "config.json").write_text(json.dumps(settings | {"dtype": dtype}, indent=2))


def _converted(weights: WeightStream, dtype: torch.dtype, buffers: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Convert the parameters. Buffers, such as a router's bias, stay in fp32 and come last, to share one file."""
    unconverted = {}
    for name, tensor in weights:
        if name in buffers:
            unconverted[name] = tensor
        else:
            yield name, tensor.to(dtype)
    yield from unconverted.items()


def write_weights(weights: WeightStream, folder: Path) -> list[Path]:
    """Write weights as safetensors shards with an index, and return the paths of all these files."""
    folder.mkdir(exist_ok=True)
    file_of: dict[str, str] = {}
    size = 0
    copies = ((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in weights)  # no two may share memory
    for number, bucket in enumerate(buckets(copies, FILE_BYTES), 1):
        file = f"model-{number:05}.safetensors"
        save_file(dict(bucket), folder / file, metadata={"format": "pt"})
        file_of |= {name: file for name, _ in bucket}
        size += sum(tensor.nbytes for _, tensor in bucket)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": file_of}, indent=2))
    for path in weight_files(folder):  # safetensors lets only their owner read them
        shutil.copymode(index, path)
    return [index, *weight_files(folder)]


def saved_weights(checkpoint: Path) -> Iterator[tuple[str, Tensor]]:
    if (checkpoint / PORTABLE_WEIGHTS).is_dir():
        with open_weights(checkpoint / PORTABLE_WEIGHTS) as file_of:
            yield from ((name, file.get_tensor(name)) for name, file in file_of.items())
        return
    stored: dict[str, Any] = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    for key in (key for key in stored if key.startswith("weights.")):
        tensor = torch.empty(stored[key].size)
        with warnings.catch_warnings(action="ignore"):  # it would say that no process group exists
            dcp.load({key: tensor}, checkpoint_id=checkpoint, no_dist=True)
        yield from checkpoint_views(key.removeprefix("weights."), tensor)
