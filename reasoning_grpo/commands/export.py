"""`export`: write a run's newest checkpoint as a Hugging Face model."""

import tempfile
from pathlib import Path

from reasoning_grpo.config.definitions import build_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import fetch_model
from reasoning_grpo.output.checkpoints import MANIFEST, newest_whole
from reasoning_grpo.output.folder import RunFolder


def export(source: Path, destination: Path, dtype: str) -> int:
    """Write the model of a checkpoint, or of a run's newest intact checkpoint."""
    checkpoints = [source] if (source / MANIFEST).exists() else RunFolder(source).checkpoints.published()
    if not checkpoints:
        raise BadInput(f"{source} holds no checkpoint. Give a run that had system.checkpoint_last=true.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination} already exists, and is never overwritten. Choose a new folder.")
    checkpoint, manifest = newest_whole(checkpoints)
    config = build_config(manifest.config)
    initial_model = fetch_model(config.model)

    from reasoning_grpo.models.writing import PORTABLE_WEIGHTS, export_model, saved_weights  # slow to import

    if config.system.has_custom_trainer and not (checkpoint / PORTABLE_WEIGHTS).is_dir():
        raise BadInput(
            f"{checkpoint} is in the format of the run's custom trainer, whose code `export` does not run.",
            "Let the run end, since its last checkpoint can be exported.",
        )
    destination = destination.absolute()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        unfinished = Path(scratch) / "model"
        unfinished.mkdir()
        export_model(saved_weights(checkpoint), initial_model, unfinished, dtype)
        unfinished.replace(destination)
    print(f"The model after step {manifest.progress.step} is in {destination}")
    return 0
