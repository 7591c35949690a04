"""Unpack a stranger's archive into a temporary folder, within limits."""

import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from reasoning_grpo.errors import BadInput
from reasoning_grpo.tools.findings import printable

SUFFIXES = (".tar.gz", ".tgz", ".tar")
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 32
MAX_EXPANSION = 100  # times the archive's size. Records compress about tenfold.
ALWAYS_ALLOWED_BYTES = 2**28
MAX_READ_BYTES = 2**20
SPARE_DISK_BYTES = 2**28
FIX = "Ask its submitter for the archive that `reasoning-grpo package` wrote."


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.endswith(SUFFIXES)


@contextmanager
def unpacked(archive: Path) -> Iterator[Path]:
    """Yield a temporary folder with the archive's files."""
    with tempfile.TemporaryDirectory(prefix="review-") as scratch:
        try:
            with archive.open("rb") if archive.suffix == ".tar" else gzip.open(archive) as file:
                allowed = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size)
                _unpack(_Bounded(file, allowed), Path(scratch))
        except _Refused as error:
            raise BadInput(f"{archive.name} is not unpacked, since {printable(error)[:300]}.", FIX) from error
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
            raise BadInput(f"{archive.name} is damaged, or is no tar archive.", FIX) from error
        yield Path(scratch).resolve()


class _Refused(Exception):
    pass


class _Bounded:
    """The decompressed stream. It is bounded here, since tarfile reads a header of any size into memory."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, allowed_bytes: int) -> None:
        self._file, self.tell, self._allowed_bytes = file, file.tell, allowed_bytes

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_READ_BYTES:
            raise _Refused("a header is over 1 MiB")
        self.require_within_limit(self.tell())
        return self._file.read(size)

    def seek(self, position: int) -> int:
        self.require_within_limit(position)
        return self._file.seek(position)

    def require_within_limit(self, position: int) -> None:
        if position > self._allowed_bytes:
            raise _Refused(f"it would grow to over {MAX_EXPANSION} times its size")


def _unpack(stream: _Bounded, folder: Path) -> None:
    source: Any = stream
    with tarfile.open(fileobj=source, mode="r:") as archive:
        for count, entry in enumerate(archive, 1):
            name = PurePosixPath(entry.name)
            if count > MAX_ENTRIES:
                raise _Refused(f"it has over {MAX_ENTRIES:,} entries")
            if name.is_absolute() or ".." in name.parts:
                raise _Refused(f"{entry.name} lies outside its folder")
            if len(name.parts) > MAX_DEPTH or any(len(os.fsencode(part)) > 255 for part in name.parts):
                raise _Refused(f"this name is too long: {entry.name}")
            if not (entry.isdir() or entry.isfile()) or entry.issparse() or entry.size < 0:
                raise _Refused(f"{entry.name} is a link or a special file")
            stream.require_within_limit(entry.offset_data + entry.size)
            try:
                _write(archive, entry, folder / name)
            except (FileExistsError, NotADirectoryError) as error:
                raise _Refused(f"it holds {entry.name} twice") from error
    while stream.read(MAX_READ_BYTES):  # gzip's checksum comes last
        pass


def _write(archive: tarfile.TarFile, entry: tarfile.TarInfo, path: Path) -> None:
    """Write one entry without its owner or mode, so that nothing becomes executable."""
    if entry.isdir():
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.size > shutil.disk_usage(path.parent).free - SPARE_DISK_BYTES:
        raise BadInput("The temporary folder has no room for this archive.", "Set TMPDIR to a larger disk.")
    content = archive.extractfile(entry)
    assert content
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
    if entry.mtime == 0:  # by which the packages of release 0.2 are known
        os.utime(path, (0, 0))
