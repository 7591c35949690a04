"""`export`: a run's newest checkpoint as a Hugging Face model."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from reasoning_grpo.config.loading import build_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.runs.checkpoints import MANIFEST, DamagedCheckpoint, Manifest, crc32, read_manifest
from reasoning_grpo.runs.folder import RunFolder


def export(source: Path, destination: Path, dtype: str) -> int:
    checkpoints = [source] if (source / MANIFEST).exists() else RunFolder(source).checkpoints.published()
    if not checkpoints:
        raise BadInput(f"{source} holds no checkpoint. Give a run that had system.checkpoint_last=true.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination} already exists, and is never overwritten. Choose a new folder.")
    checkpoint, manifest = _newest_whole(checkpoints)
    starting_model = fetch_model(build_config(manifest.config).model)

    from reasoning_grpo.models.export import export_model

    destination = destination.absolute()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        unfinished = Path(scratch) / "model"
        unfinished.mkdir()
        export_model(checkpoint, starting_model, unfinished, dtype)
        unfinished.replace(destination)
    print(f"The model after step {manifest.progress.step} is in {destination}")
    return 0


def _newest_whole(checkpoints: list[Path]) -> tuple[Path, Manifest]:
    for checkpoint in reversed(checkpoints):
        with suppress(DamagedCheckpoint):
            manifest = read_manifest(checkpoint)
            if all(crc32(checkpoint / name) == checksum for name, checksum in manifest.file_crc32.items()):
                return checkpoint, manifest
        print(f"Warning: the checkpoint {checkpoint} is damaged.", file=sys.stderr)
    raise DamagedCheckpoint.at(checkpoints[-1])
