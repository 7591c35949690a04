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

from reasoning_grpo.errors import BadInput, HostFault, OutOfMemory
from reasoning_grpo.tools.findings import printable

SUFFIXES = (".tar.gz", ".tgz", ".tar")
MAX_PATHS = 1_000_000  # files and folders
BYTES_PER_PATH = 100  # of the archive. A record takes several times that, and its line in the manifest about 40.
ALWAYS_ALLOWED_PATHS = 2000
MAX_DEPTH, MAX_NAME_BYTES = 32, 1024
MAX_HEADER_BYTES, MAX_HEADER_FIELDS = 2**14, 32
USUAL_EXPANSION, MAX_EXPANSION = 25, 100  # times the archive's size. Records compress about tenfold.
ALWAYS_ALLOWED_BYTES = 2**23
BLOCK_BYTES = 4096  # that a file or a folder may take besides its contents
SPARE_DISK_BYTES = 2**26
FIX = "Ask its submitter for the archive that `reasoning-grpo package` wrote."


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.endswith(SUFFIXES)


@contextmanager
def unpacked(archive: Path) -> Iterator[Path]:
    """Yield a temporary folder with the archive's files. Nothing is written until the whole archive is found sound.

    If room or memory runs out, an archive is to blame only if it grows far more than a package does.
    """
    content_bytes, paths = _measure(archive)
    is_inflated = content_bytes > USUAL_EXPANSION * archive.stat().st_size
    needed = content_bytes + paths * BLOCK_BYTES + SPARE_DISK_BYTES
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        if is_inflated:
            raise _inflated(archive, "room")
        cause = f"{tempfile.gettempdir()} has no room to unpack {archive.name}, which needs {needed / 2**20:,.0f} MiB."
        raise HostFault(cause, "Set TMPDIR to a larger disk.")
    scratch = tempfile.mkdtemp(prefix="review-")
    try:
        with _entries(archive) as entries:
            for entry, content in entries:
                _write(entry, content, Path(scratch, entry.name))
        yield Path(scratch).resolve()
    except (MemoryError, HostFault) as error:
        if is_inflated and isinstance(error.__cause__ or error, MemoryError | OutOfMemory):
            raise _inflated(archive, "memory") from error
        raise
    finally:
        try:
            shutil.rmtree(scratch, ignore_errors=True)
        finally:  # a signal may have cut that short
            shutil.rmtree(scratch, ignore_errors=True)


def _inflated(archive: Path, lacking: str) -> BadInput:
    cause = f"{archive.name} grows to over {USUAL_EXPANSION} times its size, and there is no {lacking} for that."
    return BadInput(cause, FIX)


class _Refused(Exception):
    pass


class _Bounded:
    """The decompressed stream. It is bounded here, since tarfile reads headers of any size and number into memory."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, allowed_bytes: int) -> None:
        self._file, self.tell, self._allowed_bytes = file, file.tell, allowed_bytes
        self.readable_bytes = MAX_HEADER_BYTES  # until the next entry

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.readable_bytes:
            raise _Refused("a header is over 16 KiB")
        self.readable_bytes -= size
        self.require_within_limit(self.tell())
        return self._file.read(size)

    def seek(self, position: int) -> int:
        self.require_within_limit(position)
        return self._file.seek(position)

    def require_within_limit(self, position: int) -> None:
        if position > self._allowed_bytes:
            raise _Refused(f"it would grow to over {MAX_EXPANSION} times its size")


Entries = Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]


@contextmanager
def _entries(archive: Path) -> Iterator[Entries]:
    """Yield the archive's checked entries, each with its content. A folder has none."""
    try:
        with archive.open("rb") if archive.suffix == ".tar" else gzip.open(archive) as file:
            yield _read(_Bounded(file, max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size)))
    except _Refused as error:
        raise BadInput(f"{archive.name} is not unpacked, since {printable(error)[:300]}.", FIX) from error
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        raise BadInput(f"{archive.name} is damaged, or is no tar archive.", FIX) from error


def _read(stream: _Bounded) -> Entries:
    source: Any = stream
    with tarfile.open(fileobj=source, mode="r:") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            _require_plain(entry)
            stream.require_within_limit(entry.offset_data + entry.size)
            stream.readable_bytes = entry.size
            yield entry, archive.extractfile(entry)
            stream.readable_bytes = MAX_HEADER_BYTES
    stream.readable_bytes = 2**63
    while stream.read(2**20):  # gzip's checksum comes last
        pass


def _require_plain(entry: tarfile.TarInfo) -> None:
    name = PurePosixPath(entry.name)
    if len(entry.pax_headers) > MAX_HEADER_FIELDS:  # those of a global header are copied for each later entry
        raise _Refused(f"a header has over {MAX_HEADER_FIELDS} fields")
    if name.is_absolute() or ".." in name.parts:
        raise _Refused(f"{entry.name} lies outside its folder")
    has_long_part = any(len(os.fsencode(part)) > 255 for part in name.parts)
    if has_long_part or len(name.parts) > MAX_DEPTH or len(os.fsencode(name)) > MAX_NAME_BYTES:
        raise _Refused(f"this name is too long: {entry.name[:100]}")
    if not (entry.isdir() or entry.isfile()) or entry.issparse() or entry.size < 0:
        raise _Refused(f"{entry.name} is a link or a special file")


def _measure(archive: Path) -> tuple[int, int]:
    """Return the bytes of the archive's files, and the number of files and folders that it unpacks to."""
    allowed_paths = min(MAX_PATHS, ALWAYS_ALLOWED_PATHS + archive.stat().st_size // BYTES_PER_PATH)
    content_bytes, paths = 0, set[int]()  # as hashes, since the names may be long
    with _entries(archive) as entries:
        for count, (entry, _) in enumerate(entries, 1):
            parts = PurePosixPath(entry.name).parts
            paths.update(hash(parts[: depth + 1]) for depth in range(len(parts)))
            if max(count, len(paths)) > allowed_paths:
                raise _Refused(f"it has over {allowed_paths:,} files and folders")
            content_bytes += entry.size
    return content_bytes, len(paths)


def _write(entry: tarfile.TarInfo, content: IO[bytes] | None, path: Path) -> None:
    """Write one entry without its owner or mode, so that nothing becomes executable."""
    try:
        (path.parent if content else path).mkdir(parents=True, exist_ok=True)
        if content:
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise _Refused(f"it holds {entry.name} twice") from error
