"""`export`: write a run's newest checkpoint as a Hugging Face model."""

from pathlib import Path

from reasoning_grpo.tools.export import export_checkpoint


def export(source: Path, destination: Path, dtype: str) -> int:
    destination = destination.absolute()
    step = export_checkpoint(source, destination, dtype)
    print(f"The model after step {step} is in {destination}")
    return 0
