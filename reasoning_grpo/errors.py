"""Failures that reach the user as one message and an exit status, with no traceback."""


class BenchmarkError(Exception):
    exit_status: int


class BadInput(BenchmarkError):
    """A config, a data file or a model is unusable. The message names the cause and the fix."""

    exit_status = 2


class RunFailed(BenchmarkError):
    """A guard or a fault stopped the run."""

    exit_status = 3


class Interrupted(RunFailed):
    """A signal asked the run to stop."""
