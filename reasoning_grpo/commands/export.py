"""`export`: a run's newest checkpoint as a Hugging Face model."""

import tempfile
from pathlib import Path

from reasoning_grpo.config.loading import build_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.runs.checkpoints import MANIFEST, read_manifest
from reasoning_grpo.runs.folder import RunFolder


def export(source: Path, destination: Path, dtype: str) -> int:
    checkpoints = [source] if (source / MANIFEST).exists() else RunFolder(source).checkpoints.published()
    if not checkpoints:
        raise BadInput(f"{source} holds no checkpoint. Give a run that had system.checkpoint_every above 0.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination} already exists, and is never overwritten. Choose a new folder.")
    manifest = read_manifest(checkpoints[-1])
    starting_model = fetch_model(build_config(manifest.config).model)

    from reasoning_grpo.models.export import export_model

    destination = destination.absolute()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        unfinished = Path(scratch) / "model"
        unfinished.mkdir()
        export_model(checkpoints[-1], starting_model, unfinished, dtype)
        unfinished.replace(destination)
    print(f"The model after step {manifest.progress.step} is in {destination}")
    return 0
