"""Tell a fault of the reviewer's machine from a package's. The first stops a round, so no package may provoke it."""

import errno
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from reasoning_grpo.config.definitions import shipped_benchmark
from reasoning_grpo.errors import DISK_ERRORS, BadInput, BenchmarkError, HostFault, OutOfMemory
from reasoning_grpo.models.folders import fetch_model, require_named_model
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import CheckResult
from reasoning_grpo.tools.review.packages.unpacking import USUAL_EXPANSION
from reasoning_grpo.tools.review.rules.check import check_log

HOST_ERRORS = (*DISK_ERRORS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ESTALE)
MIN_MEMORY_BYTES, MAX_MEMORY_BYTES = 2**29, 2**33  # that a package may ask for, apart from a replay
MEMORY_PER_BYTE = 4  # of its files
PROBE_BYTES = 2**20


def require_readable(package: Path) -> None:
    """Refuse files that the reviewer may not read. Many tests would take them for missing."""
    for path in (package, *(entry for entry in _entries(package) if not os.path.islink(entry))):  # noqa: PTH114, never raises
        if not os.access(path, os.R_OK | (os.X_OK if path.is_dir() else 0)):
            raise HostFault(f"You may not read {path}.", "Correct its permissions.")


def require_sound_host(package: Path, error: Exception | None = None) -> None:
    """Raise HostFault if this machine is to blame for an error, or could be for a test that failed."""
    has_links = any(path.is_symlink() for path in _entries(package))  # one may lead to a device that always fails
    for cause in _causes(error):
        if isinstance(cause, ImportError) and cause.name:  # nothing of a package is imported
            raise HostFault(f"A library failed to load: {cause}.", "Check the memory and the installation.") from error
        if isinstance(cause, OSError) and _is_of_the_host(cause) and not has_links:
            raise HostFault(f"This machine failed: {cause}.", "Check its disks, permissions and limits.") from error
    require_readable(package)
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(PROBE_BYTES))
    except OSError as failure:
        raise HostFault(f"The temporary folder cannot be written: {failure}.", "Set TMPDIR to another.") from error
    # A package that asks for more memory than its size explains is at fault itself.
    needed = _allowed_memory(package) if isinstance(error, MemoryError) else MIN_MEMORY_BYTES
    if error and not isinstance(error, BenchmarkError) and not _can_allocate(needed):
        raise HostFault(f"Less than {needed / 2**30:.1f} GiB of memory is free.", "Use a larger machine.") from error


def require_means_to_replay(log: Log, audit: CheckResult, error: BadInput | OutOfMemory) -> None:
    """Raise HostFault if a closed run's replay lacked memory or its model. An open run can ask for anything."""
    if log.value("submission_division") != "closed" or not (audit.passed and check_log(log).passed):
        return
    if isinstance(error, OutOfMemory):
        raise HostFault(error.cause, error.fix) from error
    if definition := shipped_benchmark(log.benchmark, log.rules.version):
        try:
            require_named_model(definition.model, fetch_model(definition.model))
        except BadInput as lack:
            raise HostFault(lack.cause, f"Get it with `prepare {log.benchmark} --model-only`.") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_of_the_host(error: OSError) -> bool:
    """A log can name a forbidden path, so the permissions that review itself needs are tested directly."""
    return error.errno in HOST_ERRORS or (isinstance(error, PermissionError) and not error.filename)


def _entries(package: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(package):
        yield from (Path(folder, name) for name in (*folders, *files))


def _allowed_memory(package: Path) -> int:
    if package.is_dir():
        size = sum(path.lstat().st_size for path in _entries(package))
    else:
        size = USUAL_EXPANSION * package.stat().st_size
    return min(MIN_MEMORY_BYTES + MEMORY_PER_BYTE * size, MAX_MEMORY_BYTES)


def _can_allocate(size: int) -> bool:
    try:
        mmap.mmap(-1, size).close()
    except (OSError, MemoryError):
        return False
    return psutil.virtual_memory().available >= size
