"""Files as a whole: writing one at once, and its hash."""

import hashlib
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """A crash leaves the old text or the new, never a part."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
