"""Checkpoints on disk. One is either complete or invisible."""

import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Draft, Progress

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
Checksums = list[tuple[Path, int]]


class Manifest(BaseModel, ser_json_inf_nan="constants"):
    format_version: int
    config: dict[str, Any]  # by dotted key
    progress: Progress
    file_bytes: dict[str, int]
    file_crc32: dict[str, int] = {}  # release 0.1 stored none


class DamagedCheckpoint(BadInput):
    @classmethod
    def at(cls, checkpoint: Path) -> Self:
        return cls(
            f"The checkpoint {checkpoint} is damaged or incomplete, and no earlier one is whole. "
            "Restore it, or move it away to start again."
        )


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    @property
    def unfinished(self) -> Path:
        return self.path / "unfinished"

    def published(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))

    def readable(self) -> Iterator[tuple[Path, Manifest]]:
        """Newest first: those whose manifest and sizes are right. Their checksums are still to be compared."""
        for checkpoint in reversed(self.published()):
            with suppress(DamagedCheckpoint):
                yield checkpoint, read_manifest(checkpoint)

    def set_aside_after(self, whole: Path) -> None:
        for damaged in takewhile(lambda one: one != whole, reversed(self.published())):
            aside = damaged.rename(self.path / f"damaged_{damaged.name}_{time.time_ns()}")
            print(f"So {whole.name} is used, and the damaged one is now {aside}.", file=sys.stderr)

    def clear_unfinished(self) -> None:
        shutil.rmtree(self.unfinished, ignore_errors=True)

    def publish(self, config: dict[str, Any], progress: Progress, checksums: dict[str, int], keep: int) -> Path:
        """Make what was written to `unfinished` the newest checkpoint, and only then drop the oldest."""
        files = [path for path in self.unfinished.rglob("*") if path.is_file()]
        sizes = {str(path.relative_to(self.unfinished)): path.stat().st_size for path in files}
        manifest = Manifest(
            format_version=FORMAT_VERSION, config=config, progress=progress, file_bytes=sizes, file_crc32=checksums
        )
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
    try:
        text = (checkpoint / MANIFEST).read_bytes()
        if not 1 <= (version := _Version.model_validate_json(text).format_version) <= FORMAT_VERSION:
            raise BadInput(
                f"{checkpoint} has format_version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it."
            )
        manifest = Manifest.model_validate_json(text)
        if version == 1:
            manifest.progress = _with_drafts(manifest.progress)
        if any((checkpoint / name).stat().st_size != size for name, size in manifest.file_bytes.items()):
            raise DamagedCheckpoint.at(checkpoint)
    except (FileNotFoundError, ValidationError) as error:
        raise DamagedCheckpoint.at(checkpoint) from error
    return manifest


def _with_drafts(progress: Progress) -> Progress:
    """Format 1 knew a lag of 1 and no segments, so all that it holds is the next step's finished groups."""
    for group in progress.next_groups:
        for candidate in group.candidates:
            candidate.completion.versions.append((group.weights_version, len(candidate.completion.token_ids)))
    return Progress(progress.step, drafts=[Draft(progress.step + 1, group) for group in progress.next_groups])


def are_intact(files: Checksums) -> bool:
    return all(_crc32(path) == checksum for path, checksum in files)


def newest_whole(checkpoints: list[Path], verify: Callable[[Checksums], bool] = are_intact) -> tuple[Path, Manifest]:
    """Of those that are given, oldest first."""
    for checkpoint in reversed(checkpoints):
        with suppress(DamagedCheckpoint):
            manifest = read_manifest(checkpoint)
            if verify([(checkpoint / name, checksum) for name, checksum in manifest.file_crc32.items()]):
                return checkpoint, manifest
        print(f"Warning: the checkpoint {checkpoint} is damaged.", file=sys.stderr)
    raise DamagedCheckpoint.at(checkpoints[-1])


def flushed_crc32(path: Path) -> int:
    _flush(path)
    return _crc32(path)


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
