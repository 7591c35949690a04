"""Failures that reach the user as one message and an exit status, with no traceback."""

import errno

RESUME_ADVICE = " To go on, repeat the command with resume=true and this output_dir."
_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class BenchmarkError(Exception):
    exit_status: int = 3


class BadInput(BenchmarkError):
    """A config, a data file or a model is unusable. The message names the cause and the fix."""

    exit_status = 2


class RunFailed(BenchmarkError):
    """A guard or a fault stopped the run."""

    exit_status = 3


class Interrupted(RunFailed):
    """A signal asked the run to stop."""


def disk_advice(error: BaseException) -> str | None:
    """For an error that is the disk's doing. Many others are an OSError too, such as a refused connection."""
    if isinstance(error, OSError) and error.errno in _DISK:
        return "Check that the disk has space and can be written."
    if isinstance(error, OSError) and error.filename:
        return "Check the path and its permissions."
    return None
