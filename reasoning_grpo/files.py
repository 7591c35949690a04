"""Files as a whole: writing one at once, and its hash."""

import hashlib
import os.path
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """A crash leaves the old text or the new, never a part."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def user_path(text: str) -> Path:
    """With ~ for a home folder. As in a shell, the name of a user who does not exist stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, since pathlib's would raise
