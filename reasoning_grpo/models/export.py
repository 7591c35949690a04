"""A checkpoint's model as a Hugging Face folder, written a file at a time."""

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

from reasoning_grpo.models.weights import buckets, checkpoint_views

FILE_BYTES = 4 * 2**30
COPIED = ["*token*.json", "*.jinja", "*.model", "vocab.*", "merges.txt", "generation_config.json"]


def export_model(checkpoint: Path, starting_model: Path, destination: Path, dtype: str) -> None:
    file_of: dict[str, str] = {}
    size = 0
    for number, bucket in enumerate(buckets(_weights(checkpoint, getattr(torch, dtype)), FILE_BYTES), 1):
        file = f"model-{number:05}.safetensors"
        save_file(dict(bucket), destination / file, metadata={"format": "pt"})
        file_of |= {name: file for name, _ in bucket}
        size += sum(tensor.nbytes for _, tensor in bucket)
    index = {"metadata": {"total_size": size}, "weight_map": file_of}
    (destination / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    for path in (path for pattern in COPIED for path in starting_model.glob(pattern)):
        shutil.copyfile(path, destination / path.name)
    settings = json.loads((starting_model / "config.json").read_bytes())
    # The export has no quantised weights, no layers that predict further tokens, and no code of its own.
    for key in ("quantization_config", "num_nextn_predict_layers", "auto_map", "torch_dtype"):
        settings.pop(key, None)
    (destination / "config.json").write_text(json.dumps(settings | {"dtype": dtype}, indent=2))
    for file in set(file_of.values()):  # safetensors lets only their owner read them
        shutil.copymode(destination / "config.json", destination / file)


def _weights(checkpoint: Path, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    stored: dict[str, Any] = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    for key in (key for key in stored if key.startswith("weights.")):
        tensor = torch.empty(stored[key].size)
        with warnings.catch_warnings(action="ignore"):  # it would say that no process group exists
            dcp.load({key: tensor}, checkpoint_id=checkpoint, no_dist=True)
        for name, view in checkpoint_views(key.removeprefix("weights."), tensor):
            yield name, view.to(dtype, copy=True)
