"""What runs in a verifier's worker process."""

import logging
import math
import resource
import signal
import sys
import time


def start_worker(memory_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the owner ends its workers
    logging.disable()  # math-verify warns that its own timeout is off
    compare("x+x", "2x", seconds=600)  # loads the parser, which must not count against an answer
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit
        with open("/proc/self/statm") as sizes:  # noqa: PTH123
            in_use = int(sizes.read().split()[0]) * resource.getpagesize()
        _lower_limit(resource.RLIMIT_AS, in_use + memory_bytes)


def compare(gold: str, answer: str, seconds: float) -> bool:
    from reasoning_grpo.verifier.structure import equivalent  # sympy loads in workers only

    # The pool enforces the time limit. This ends a stuck worker whose owner was killed.
    _lower_limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + 2 * seconds + 5))
    return equivalent(gold, answer)


def _lower_limit(kind: int, limit: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
