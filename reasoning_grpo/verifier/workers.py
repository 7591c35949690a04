"""Run work that may hang or exhaust memory in processes that can be killed."""

import logging
import multiprocessing
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Self

from pebble import ProcessExpired, ProcessPool

from reasoning_grpo.verifier import CONTRACT_VERSION, resolve_contract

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


def start_algebra(memory_bytes: int) -> None:
    logging.disable()  # math-verify warns that its own timeout is off
    # This loads the parser, which must not count against an answer.
    compare("x+x", "2x", seconds=600, contract=CONTRACT_VERSION)
    confine(memory_bytes)


def compare(gold: str, answer: str, seconds: float, contract: int) -> bool:
    from reasoning_grpo.verifier import readings, structure  # sympy loads in workers only

    rules = resolve_contract(contract)
    with processor_time_limit(seconds):
        if rules.reads_forms:
            return readings.equivalent_in_any_reading(gold, answer, rules)
        return structure.equivalent(gold, answer)


def timed_compare(gold: str, answer: str, seconds: float, contract: int) -> tuple[bool, float]:
    began = time.process_time()
    return compare(gold, answer, seconds, contract), time.process_time() - began


def confine(memory_bytes: int) -> None:
    """Limit the memory that this worker may allocate from now on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process ends its workers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit
        with open("/proc/self/statm") as sizes:  # noqa: PTH123
            limit = int(sizes.read().split()[0]) * resource.getpagesize() + memory_bytes
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


@contextmanager
def processor_time_limit(seconds: float) -> Iterator[None]:
    """Limit CPU time with SIGPROF, which ends the process even in native code or after its parent was killed."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
