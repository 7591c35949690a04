"""Write a file atomically, lock or hash one, and convert paths to and from ~."""

import fcntl
import hashlib
import os.path
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """Write atomically: a crash leaves the old text or the new, never a part."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Lock a folder, or a file that is created if need be. Yield False if another process holds it."""
    descriptor, is_ours = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT, 0o666), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:  # some network file systems have no locks
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
    finally:
        os.close(descriptor)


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
