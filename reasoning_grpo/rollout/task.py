"""What turns a problem into tokens, and an answer into a verdict."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from reasoning_grpo.config import Config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Candidate, Completion, Problem, Verdict
from reasoning_grpo.verifier.extraction import Extraction

Grade = Callable[[Sequence[tuple[str, str]], Extraction], list[Verdict]]


class Attempt(NamedTuple):
    problem: Problem
    seed: int
    completion: Completion


class Task(Protocol):
    """`bench` has one of its own, whose lengths and rewards come from the seeds."""

    stop_ids: list[int]

    def prompt_ids(self, problem: Problem) -> list[int]: ...
    def max_new_tokens(self, problem: Problem, seed: int) -> int: ...
    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]: ...


class VerifiedTask:
    def __init__(self, config: Config, tokens: Tokens, grade: Grade) -> None:
        self._config = config
        self._tokens = tokens
        self._grade = grade
        self.stop_ids = tokens.stop_ids

    def prompt_ids(self, problem: Problem) -> list[int]:
        return self._tokens.prompt_ids(problem.question)

    def max_new_tokens(self, problem: Problem, seed: int) -> int:
        return self._config.rollout.max_new_tokens

    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]:
        rows = [(one.problem, one.completion, self._tokens.decode(one.completion.token_ids)) for one in attempts]
        finished = [(problem.answer, text) for problem, completion, text in rows if completion.finished]
        verdicts = iter(self._grade(finished, self._config.verifier.extract))
        return [
            Candidate(completion, text, next(verdicts) if completion.finished else Verdict.CUT_OFF)
            for _, completion, text in rows
        ]
