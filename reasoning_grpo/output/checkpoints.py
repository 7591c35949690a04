"""Checkpoints on disk. One is either complete or invisible."""

import json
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

from pydantic import BaseModel

from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Completion, Problem, Progress, Sample, SampleId, Status, Verdict

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
FileChecksums = list[tuple[Path, int]]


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
        """List the checkpoints, oldest first."""
        found = [path for path in self.path.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))

    def readable(self) -> Iterator[tuple[Path, Manifest]]:
        """Yield those whose manifest and file sizes are right, newest first, without comparing their checksums."""
        for checkpoint in reversed(self.published()):
            with suppress(DamagedCheckpoint):
                yield checkpoint, read_manifest(checkpoint)

    def set_aside_after(self, whole: Path) -> None:
        for damaged in takewhile(lambda path: path != whole, reversed(self.published())):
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


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        stored = json.loads((checkpoint / MANIFEST).read_bytes())
        if not 1 <= (version := stored["format_version"]) <= FORMAT_VERSION:
            raise BadInput(
                f"{checkpoint} has format_version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it."
            )
        if version < FORMAT_VERSION:
            stored["progress"] = _migrated(stored["progress"])
        manifest = Manifest.model_validate(stored)
        if any((checkpoint / name).stat().st_size != size for name, size in manifest.file_bytes.items()):
            raise DamagedCheckpoint.at(checkpoint)
    except (FileNotFoundError, ValueError, TypeError, LookupError) as error:
        raise DamagedCheckpoint.at(checkpoint) from error
    return manifest


def _migrated(progress: dict[str, Any]) -> Progress:
    """Read the progress of format 1, which held the next step's groups, or format 2, which held `drafts` of groups."""
    step, samples = progress["step"], []
    next_groups = [{"step": step + 1, "group": group, "answers": []} for group in progress["next_groups"]]
    for draft in [*next_groups, *progress.get("drafts", [])]:
        group = draft["group"]
        for candidate, stored in enumerate([*group["candidates"], *draft["answers"]]):
            tokens = stored.get("completion", stored)  # only a graded completion was wrapped
            sample = Sample(
                group["prompt_ids"],
                Completion(tokens["token_ids"], tokens["logprobs"], tokens["finished"]),
                id=SampleId(draft["step"], group["draw"], candidate),
                problem=Problem(**group["problem"]),
            )
            versions = tokens.get("versions") or [(group["weights_version"], len(tokens["token_ids"]))]
            sample.weight_versions = [(version, length) for version, length in versions]
            if "verdict" in stored:
                sample.status, sample.text, sample.verdict = Status.GRADED, stored["text"], Verdict(stored["verdict"])
                score = stored.get("score")
                sample.reward = float(sample.verdict is Verdict.CORRECT) if score is None else score
            samples.append(sample)
    return Progress(step, samples)


def are_intact(files: FileChecksums) -> bool:
    return all(_crc32(path) == checksum for path, checksum in files)


def newest_whole(
    checkpoints: list[Path], verify: Callable[[FileChecksums], bool] = are_intact
) -> tuple[Path, Manifest]:
    """Return the newest undamaged checkpoint of those given, which are oldest first."""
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
