"""Run work that may hang or exhaust memory in processes that can be killed."""

import multiprocessing
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from pebble import ProcessExpired, ProcessPool

MEMORY_LIMIT_BYTES = 2**30


class KillablePool:
    """A thread-safe process pool. Workers start at the first call and last until `close`."""

    def __init__(self, workers: int, start: Callable[[], None], wall_seconds: float) -> None:
        self._workers, self._start, self._wall_seconds = workers, start, wall_seconds
        self._pool: ProcessPool | None = None
        self._lock = threading.Lock()

    def results(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Return each call's value, or else the exception that ended it: TimeoutError if it ran out of time."""
        futures = [self._submit(function, arguments) for arguments in calls]
        return [self._await(future, function, arguments) for future, arguments in zip(futures, calls, strict=True)]

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool.stop()
                self._pool.join()
                self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Future[Any]:
        with self._lock:
            if self._pool is None or not self._pool.active:
                context: Any = multiprocessing.get_context("spawn")  # a fork would copy the model and its threads
                self._pool = ProcessPool(self._workers, initializer=self._start, context=context)
            return self._pool.schedule(function, args=list(arguments), timeout=self._wall_seconds)

    def _await(self, future: Future[Any], function: Callable[..., Any], arguments: Any, retry: bool = True) -> Any:
        try:
            return future.result()
        except (ProcessExpired, RuntimeError) as error:  # a worker or the pool died, perhaps by no fault of the call
            if getattr(error, "exitcode", None) == -signal.SIGPROF:
                return TimeoutError()
            return self._await(self._submit(function, arguments), function, arguments, retry=False) if retry else error
        except Exception as error:  # whatever the call raised, the memory cap included
            return error
