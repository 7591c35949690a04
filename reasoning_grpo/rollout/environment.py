"""What turns a problem into tokens, and an answer into a verdict."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from reasoning_grpo.config import Config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Candidate, Completion, Problem, Verdict
from reasoning_grpo.rollout.judging import Judge


class Attempt(NamedTuple):
    problem: Problem
    seed: int
    completion: Completion


class Environment(Protocol):
    """`bench` has one of its own, whose lengths and rewards come from the seeds."""

    stop_ids: list[int]

    def prompt_ids(self, problem: Problem) -> list[int]: ...
    def max_new_tokens(self, problem: Problem, seed: int) -> int: ...
    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]: ...


class VerifiedEnvironment:
    def __init__(self, config: Config, tokens: Tokens, judge: Judge) -> None:
        self._config = config
        self._tokens = tokens
        self._judge = judge
        self.stop_ids = tokens.stop_ids

    def prompt_ids(self, problem: Problem) -> list[int]:
        return self._tokens.prompt_ids(problem.question)

    def max_new_tokens(self, problem: Problem, seed: int) -> int:
        return self._config.rollout.max_new_tokens

    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]:
        rows = [(one.problem, one.completion, self._tokens.decode(one.completion.token_ids)) for one in attempts]
        grades = iter(self._judge([(problem, text) for problem, completion, text in rows if completion.finished]))
        settings = self._config.verifier
        cut_off = Verdict.TRUNCATED, settings.failure_reward if settings.reward else None
        return [Candidate(one, text, *(next(grades) if one.finished else cut_off)) for _, one, text in rows]
