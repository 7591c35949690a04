"""Failures that reach the user as one message and an exit status, with no traceback."""

import errno
import json

RESUME_ADVICE = "To go on, repeat the command with resume=true and this output_dir."
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class BenchmarkError(Exception):
    """An error that prints its cause and its fix, and then its details on lines of their own."""

    exit_status: int = 3
    cause = fix = details = ""
    key: str | None = None  # the config key at fault, if there is one

    def __init__(self, cause: str = "", fix: str = "", *, key: str | None = None, details: str = "") -> None:
        super().__init__(cause)
        self.cause = str(cause)
        self.fix = fix
        self.key = key
        self.details = details

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}".rstrip() + f"\n{self.details}".rstrip()

    def add_detail(self, line: str) -> None:
        self.details = f"{self.details.rstrip()}\n{line}".lstrip()


class BadInput(BenchmarkError):
    """A config, a data file or a model is unusable. The message names the cause and the fix."""

    exit_status = 2


class InvalidConfig(BadInput):
    def __init__(self, faults: list[BadInput]) -> None:
        super().__init__("\n".join(map(str, faults)), key=faults[0].key)
        self.faults = faults


class RunFailed(BenchmarkError):
    """A guard or a fault stopped the run."""

    exit_status = 3


class HostFault(RunFailed):
    """This machine failed, so nothing follows about the run or the package that it was working on."""


class OutOfMemory(RunFailed):
    """A rank needed more memory than this machine has."""


class Interrupted(RunFailed):
    """A signal asked the run to stop."""


class LostPeer(RunFailed):
    """Another rank ended first, so the cause lies there."""


_SERIALIZED = (BadInput, Interrupted, LostPeer, HostFault, OutOfMemory, RunFailed)


def error_to_json(error: BenchmarkError) -> str:
    """Serialize an error for another process, which need not know its subclass."""
    kind = next((kind for kind in _SERIALIZED if isinstance(error, kind)), RunFailed)
    fields = {"cause": error.cause or str(error), "fix": error.fix, "key": error.key, "details": error.details}
    return json.dumps([kind.__name__, fields])


def error_from_json(text: str | bytes) -> BenchmarkError:
    kind, fields = json.loads(text)
    return {known.__name__: known for known in _SERIALIZED}[kind](**fields)


def first_line(error: BaseException) -> str:
    """Return the first line of a library's message."""
    return str(error).strip().partition("\n")[0]


def disk_advice(error: BaseException) -> str | None:
    """Return advice if the disk caused the error. Other causes raise OSError too, such as a refused connection."""
    if isinstance(error, OSError) and error.errno in DISK_ERRORS:
        return "Check that the disk has space and can be written."
    if isinstance(error, OSError) and error.filename:
        return "Check the path and its permissions."
    return None
