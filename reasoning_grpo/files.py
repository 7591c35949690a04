"""Write a file atomically, hash one, and convert paths to and from ~."""

import hashlib
import os.path
import re
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """Write atomically: a crash leaves the old text or the new, never a part."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def user_path(text: str) -> Path:
    """Expand ~ to a home folder. As in a shell, the name of a user who does not exist stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, since pathlib's would raise


def without_home(text: str) -> str:
    """Replace the home folder that starts any path in `text` with ~: this user's, /home/NAME, /Users/NAME or /root."""
    homes = [r"/(?:home|Users)/[\w.@+$-]*[\w$]", "/root"]
    if (home := str(user_path("~")).rstrip("/")).startswith("/"):
        homes.insert(0, re.escape(home))
    path_start, name_end = r"(?:(?<![\w.~/-])|(?<=://))", r"(?![\w-]|\.\w)"
    return re.sub(f"{path_start}(?:{'|'.join(homes)}){name_end}", "~", text)
