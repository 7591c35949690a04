"""Grade completions: numbers and words in this process, and algebra in workers that can be killed."""

from collections.abc import Sequence
from functools import partial

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier import CONTRACT_VERSION, resolve_contract
from reasoning_grpo.verifier.extraction import Extraction, extract_answer
from reasoning_grpo.verifier.forms import compare_forms, compare_values
from reasoning_grpo.verifier.notation import normalise
from reasoning_grpo.verifier.spelling import respell_numbers
from reasoning_grpo.verifier.workers import MEMORY_LIMIT_BYTES, KillablePool, compare, start_algebra, timed_compare

MAX_COMPLETION_CHARACTERS = 2_000_000
MAX_ANSWER_CHARACTERS = 1_000
TIME_LIMIT_SECONDS = 5.0
WALL_TIME_FACTOR = 60  # the wall-clock limit only catches a worker that gets no CPU time at all
Pair = tuple[str, str]


class Verifier(KillablePool):
    """Grade batches of completions. `seconds` is CPU time, so that load on the machine changes no verdict."""

    def __init__(
        self, workers: int = 2, seconds: float = TIME_LIMIT_SECONDS, memory_bytes: int = MEMORY_LIMIT_BYTES
    ) -> None:
        super().__init__(workers, partial(start_algebra, memory_bytes), seconds * WALL_TIME_FACTOR)
        self._seconds = seconds

    def grade(self, cases: Sequence[Pair], extraction: Extraction, contract: int = CONTRACT_VERSION) -> list[Verdict]:
        """Return a verdict for each (reference answer, completion), under a version of the grading contract."""
        results = [grade_plain(gold, completion, extraction, contract) for gold, completion in cases]
        pairs = [pair for pair in dict.fromkeys(results) if isinstance(pair, tuple)]
        compared = self.results(compare, [(*pair, self._seconds, contract) for pair in pairs])
        verdicts = dict(zip(pairs, map(_verdict, compared), strict=True))
        return [verdicts[result] if isinstance(result, tuple) else result for result in results]

    def grade_within(self, pairs: Sequence[Pair], seconds: float, contract: int) -> list[Verdict]:
        """Compare normalised answers, and report a timeout for those that took over `seconds`.

        The workers keep the full time limit, so a short limit kills none of them.
        """
        results = self.results(timed_compare, [(*pair, TIME_LIMIT_SECONDS, contract) for pair in pairs])
        return [_timed_verdict(result, seconds) for result in results]


def _timed_verdict(result: tuple[bool, float] | Exception, limit: float) -> Verdict:
    if isinstance(result, Exception):
        return _verdict(result)
    agree, seconds = result
    return _verdict(agree) if seconds <= limit else Verdict.TIMEOUT


def _verdict(result: bool | Exception) -> Verdict:
    if isinstance(result, Exception):
        return Verdict.TIMEOUT if isinstance(result, TimeoutError) else Verdict.FAULT
    return Verdict.CORRECT if result else Verdict.WRONG


def grade_plain(gold: str, completion: str, extraction: Extraction, contract: int = CONTRACT_VERSION) -> Verdict | Pair:
    """Return the verdict, or the two normalised answers if comparing them takes algebra."""
    rules = resolve_contract(contract)
    if len(completion) > MAX_COMPLETION_CHARACTERS:
        return Verdict.WRONG
    if extraction == "last_number" and rules.respells:
        completion = respell_numbers(completion)
    answer = extract_answer(completion, extraction)
    if answer is None or max(len(gold), len(answer)) > MAX_ANSWER_CHARACTERS:
        return Verdict.WRONG
    pair = normalise(gold, rules), normalise(answer, rules)
    outcome = compare_values(*pair, rules)
    if isinstance(outcome, tuple) and rules.reads_forms:
        outcome = compare_forms(*pair, rules)
    return outcome if isinstance(outcome, tuple) else _verdict(outcome)
