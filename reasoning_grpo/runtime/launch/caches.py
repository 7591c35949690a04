"""Clear the file caches before a run, so that it gains nothing from the run before it."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from reasoning_grpo.errors import BadInput

DROP_CACHES = Path("/proc/sys/vm/drop_caches")
Method = Literal["drop_caches", "evict_inputs"]


def clear_caches(inputs: Iterable[Path], nodes: int, is_required: bool) -> Method | None:
    """Flush the host's caches if CLEAR_CACHES=1 asks for it, or else evict the input folders' files if required.

    Return the method that succeeded.
    """
    if os.environ.get("CLEAR_CACHES") == "1":
        if flush_caches():
            return "drop_caches"
        if nodes > 1:  # node 0 logs one method for them all
            raise BadInput(
                "On several nodes, CLEAR_CACHES=1 must succeed on each.",
                "Run as root, or leave it out: a submission then evicts only its own input files.",
            )
    elif not is_required:
        return None
    if not can_evict():
        print("This operating system cannot evict files, so the log says cache_clear=false.", file=sys.stderr)
        return None
    for path in (path for folder in inputs for path in folder.iterdir() if path.is_file()):
        _evict(path)
    return "evict_inputs"


def flush_caches() -> bool:
    try:
        with DROP_CACHES.open("w") as control:
            os.sync()
            control.write("3")
    except OSError as error:
        print(
            f"Note: the host's caches could not be flushed ({error.strerror}). That needs root and, in a container, "
            "--privileged. Only this run's own input files can be evicted.",
            file=sys.stderr,
        )
        return False
    return True


def can_evict() -> bool:
    return hasattr(os, "posix_fadvise")


def _evict(path: Path) -> None:
    """Drop a file from the page cache, which anyone who can read it may do."""
    if not os.access(path, os.R_OK):  # so the run does not read it either
        return
    with path.open("rb") as file:
        with suppress(OSError):  # a read-only file system may refuse, and has no dirty pages
            os.fsync(file.fileno())  # dirty pages would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
