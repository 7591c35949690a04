"""The functions that run in a verifier's worker process."""

import logging
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from reasoning_grpo.verifier import CONTRACT_VERSION, resolve_contract


def start_algebra(memory_bytes: int) -> None:
    logging.disable()  # math-verify warns that its own timeout is off
    compare(
        "x+x", "2x", seconds=600, contract=CONTRACT_VERSION
    )  # loads the parser, which must not count against an answer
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
