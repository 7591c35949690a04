"""Identify a model by its files, whatever its name or folder."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from reasoning_grpo.config.schema import ModelConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import file_sha256, user_path
from reasoning_grpo.models.files import defining_files


def model_sha256(folder: Path) -> str:
    """Hash the output that `sha256sum` would print for the model's files, sorted by name."""
    files = sorted(defining_files(folder))
    with ThreadPoolExecutor() as threads:
        digests = threads.map(lambda path: _remembered_sha256(path, path.stat().st_ctime_ns), files)
        listing = "".join(f"{digest}  {path.name}\n" for digest, path in zip(digests, files, strict=True))
    return hashlib.sha256(listing.encode()).hexdigest()


def require_named_model(model: ModelConfig, folder: Path) -> None:
    """Refuse any model but the benchmark's. Without a pinned hash, a hub name must not resolve to a local folder."""
    if model.sha256:
        if (found := model_sha256(folder)) != model.sha256:
            raise BadInput(
                f"model.name: the files in {folder} have SHA-256 {found}, but the benchmark pins {model.sha256}.",
                "Move that folder away, so that the model is downloaded. To train another model, add division=open.",
                key="model.name",
            )
    elif not (path := user_path(model.name)).is_absolute() and path.is_dir():
        raise BadInput(
            f"model.name: the folder {folder} would stand in for {model.name} of the hub.",
            "Start from another folder. To train this model, add division=open.",
            key="model.name",
        )


@cache
def _remembered_sha256(path: Path, changed_at: int) -> str:
    return file_sha256(path)
