"""Recognize an unpacked package, and compare its files with the hashes in its manifest."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from reasoning_grpo.files import file_sha256
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.tools.findings import CheckResult, Finding, Status
from reasoning_grpo.tools.review.rules.system_description import read_description

NAME = "manifest.json"
MAX_BYTES = 2**28
# `package` adds this field to the archived system descriptions. No submission passes without its description, so a
# package cannot pose as an unpackaged submission by losing its manifest.
PACKAGED_FIELD = "package_manifest"
REPORT = RunFolder(Path()).report.name  # a reviewer may write one into the package, and no test reads it


class Manifest(BaseModel):
    format_version: Literal[1]
    files: dict[str, str]  # SHA-256 by path from the root


def read_manifest(root: Path) -> Manifest | None:
    path = root / NAME
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        return None


def is_package(root: Path) -> bool:
    """Test whether a folder is an unpacked package, even one that has lost its manifest."""
    descriptions = list(root.glob("systems/*.json"))
    has_manifest = read_manifest(root) or (descriptions and os.path.lexists(root / NAME))
    return bool(has_manifest) or any(PACKAGED_FIELD in read_description(path) for path in descriptions)


def check_manifest(root: Path) -> CheckResult:
    return CheckResult(root, list(_findings(root)), "manifest")


def _findings(root: Path) -> Iterator[Finding]:
    """Compare every file under `root` with the manifest. A listed name is compared, and never used as a path."""
    path = root / NAME
    if not os.path.lexists(path):
        if is_package(root):
            yield Finding("manifest", f"{NAME} is missing, but these files come from a package. Unpack it again.")
        else:
            message = f"There is no {NAME}, so files that were removed, changed or added may go unnoticed."
            yield Finding("manifest", message, status="skipped")
        return
    if not (manifest := read_manifest(root)):
        yield Finding("manifest", f"{NAME} is damaged, over 256 MiB, or from a later release.")
        return
    # Links to folders are listed and not followed, so nothing can hide behind one.
    entries = (entry for entry in root.rglob("*") if entry != path and (entry.is_symlink() or not entry.is_dir()))
    present = {entry.relative_to(root).as_posix(): entry for entry in entries}
    for name in sorted(manifest.files.keys() | present.keys()):
        if name not in present:
            yield Finding("manifest", f"{name} is missing.", about=root / name)
        elif name not in manifest.files:
            status: Status = "warning" if present[name].name == REPORT else "failed"
            yield Finding("manifest", f"{name} was added after the package was made.", status=status, about=root / name)
        elif not present[name].is_file() or file_sha256(present[name]) != manifest.files[name]:
            yield Finding("manifest", f"{name} was changed after the package was made.", about=root / name)
