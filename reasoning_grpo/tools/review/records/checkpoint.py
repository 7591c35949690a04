"""Find a checkpoint to replay from. It comes from a submitter, so nothing in it may run."""

import pickle
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import TensorStorageMetadata

from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.checkpoints import MANIFEST
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.tools.findings import printable

INDEX = ".metadata"  # torch.distributed.checkpoint pickles it
# Everything that the index of a checkpoint of plain tensors names.
ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32", "bfloat16"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def kept_steps(run: RunFolder) -> dict[int, Path]:
    return {int(path.name.removeprefix("step_")): path for path in run.checkpoints.published()}


def find_checkpoint(run: RunFolder, step: int, has_custom_trainer: bool) -> Path:
    if not (checkpoint := kept_steps(run).get(step)):
        kept = ", ".join(map(str, kept_steps(run))) or "none"
        raise BadInput(f"--from-checkpoint: the run kept no checkpoint of step {step}. It has {kept}.")
    if not has_custom_trainer:  # which the reviewer has named, and so trusts with its own files
        _require_only_tensors(checkpoint)
    return checkpoint.absolute()


def _require_only_tensors(checkpoint: Path) -> None:
    try:
        with (checkpoint / INDEX).open("rb") as file:
            entries = _IndexReader(file).load().state_dict_metadata.values()
        if not all(type(entry) is TensorStorageMetadata for entry in entries):
            raise pickle.UnpicklingError("it holds more than tensors")
    except Exception as error:  # a pickle can fail in any way
        raise BadInput(
            printable(f"{checkpoint} is not a plain checkpoint of our trainer ({error}), so it is not loaded."),
            f"If the run had a custom trainer, as its {MANIFEST} says, read that code and give system.trainer.",
        ) from error
