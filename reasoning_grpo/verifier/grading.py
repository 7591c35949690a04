"""The verifier: plain answers are graded at once, and the rest in workers that can be killed."""

import multiprocessing
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from pebble import ProcessExpired, ProcessPool

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier import worker
from reasoning_grpo.verifier.extraction import Extraction, extract_answer
from reasoning_grpo.verifier.notation import normalise
from reasoning_grpo.verifier.plain import compare_plain

MAX_COMPLETION_CHARACTERS = 2_000_000
MAX_ANSWER_CHARACTERS = 1_000
TIME_LIMIT_SECONDS = 5.0
MEMORY_LIMIT_BYTES = 2**30
Pair = tuple[str, str]


class Verifier:
    """Safe to call from any thread. Workers start at the first symbolic answer and last until `close`."""

    def __init__(
        self, workers: int = 2, seconds: float = TIME_LIMIT_SECONDS, memory_bytes: int = MEMORY_LIMIT_BYTES
    ) -> None:
        self._workers = workers
        self._seconds = seconds
        self._memory_bytes = memory_bytes
        self._pool: ProcessPool | None = None
        self._lock = threading.Lock()

    def grade(self, cases: Sequence[Pair], extraction: Extraction) -> list[Verdict]:
        """A verdict for each (gold answer, completion)."""
        results = [_grade_plain(gold, completion, extraction) for gold, completion in cases]
        futures = {pair: self._submit(pair) for pair in dict.fromkeys(results) if isinstance(pair, tuple)}
        verdicts = {pair: self._await(pair, future) for pair, future in futures.items()}
        return [verdicts[result] if isinstance(result, tuple) else result for result in results]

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

    def _submit(self, pair: Pair) -> Future[bool]:
        with self._lock:
            if self._pool is None or not self._pool.active:
                context: Any = multiprocessing.get_context("spawn")  # a fork would copy the model and its threads
                self._pool = ProcessPool(
                    self._workers, initializer=worker.start_worker, initargs=[self._memory_bytes], context=context
                )
            return self._pool.schedule(worker.compare, args=[*pair, self._seconds], timeout=self._seconds)

    def _await(self, pair: Pair, future: Future[bool], retry: bool = True) -> Verdict:
        try:
            return Verdict.CORRECT if future.result() else Verdict.WRONG
        except TimeoutError:
            return Verdict.TIMEOUT
        except (ProcessExpired, RuntimeError):  # a worker or the pool died, perhaps through no fault of the answer
            return self._await(pair, self._submit(pair), retry=False) if retry else Verdict.FAULT
        except Exception:  # whatever the algebra raised, the memory cap included
            return Verdict.FAULT


def _grade_plain(gold: str, completion: str, extraction: Extraction) -> Verdict | Pair:
    """The verdict, or the normalised answers if it takes algebra."""
    answer = extract_answer(completion, extraction) if len(completion) <= MAX_COMPLETION_CHARACTERS else None
    if answer is None or max(len(gold), len(answer)) > MAX_ANSWER_CHARACTERS:
        return Verdict.WRONG
    pair = normalise(gold), normalise(answer)
    agree = compare_plain(*pair)
    if agree is None:
        return pair
    return Verdict.CORRECT if agree else Verdict.WRONG
