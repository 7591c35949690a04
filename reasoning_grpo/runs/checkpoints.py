"""Checkpoints on disk. One is either complete or invisible."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Progress

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


class Manifest(BaseModel, ser_json_inf_nan="constants"):
    format_version: int
    config: dict[str, Any]  # by dotted key
    progress: Progress
    file_bytes: dict[str, int]


@dataclass(frozen=True)
class CheckpointShelf:
    path: Path

    @property
    def unfinished(self) -> Path:
        return self.path / "unfinished"

    def published(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))

    def clear_unfinished(self) -> None:
        shutil.rmtree(self.unfinished, ignore_errors=True)

    def publish(self, config: dict[str, Any], progress: Progress, keep: int) -> Path:
        """Make what was written to `unfinished` the newest checkpoint, and only then drop the oldest."""
        sizes = {path.name: path.stat().st_size for path in self.unfinished.iterdir()}
        manifest = Manifest(format_version=FORMAT_VERSION, config=config, progress=progress, file_bytes=sizes)
        (self.unfinished / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        _flush(self.unfinished / MANIFEST)
        _flush(self.unfinished)
        newest = self.unfinished.rename(self.path / f"step_{progress.step:06}")
        _flush(self.path)
        for old in self.published()[:-keep]:
            shutil.rmtree(old.rename(self.unfinished))
        return newest


class _Version(BaseModel):
    format_version: int


def read_manifest(checkpoint: Path) -> Manifest:
    damaged = f"The checkpoint {checkpoint} is damaged or incomplete. Move it away to use the one before."
    try:
        text = (checkpoint / MANIFEST).read_bytes()
        if (version := _Version.model_validate_json(text).format_version) != FORMAT_VERSION:
            raise BadInput(
                f"{checkpoint} has format_version {version}; this release reads {FORMAT_VERSION}. Upgrade it."
            )
        manifest = Manifest.model_validate_json(text)
        if any((checkpoint / name).stat().st_size != size for name, size in manifest.file_bytes.items()):
            raise BadInput(damaged)
    except (FileNotFoundError, ValidationError) as error:
        raise BadInput(damaged) from error
    return manifest


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
