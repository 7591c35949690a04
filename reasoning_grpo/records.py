"""What flows between the stages of a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    question: str
    answer: str
    columns: dict[str, Any] = field(default_factory=dict, hash=False)  # the rest of its row, for verifier.reward


@dataclass(frozen=True, slots=True)
class Request:
    """One completion to generate. A temperature of 0 is greedy."""

    prompt_ids: list[int]
    seed: int
    temperature: float
    max_new_tokens: int


@dataclass(frozen=True, slots=True)
class Completion:
    """An engine's answer. A stop token, if one ended it, is the last of `token_ids`."""

    token_ids: list[int]
    logprobs: list[float]
    finished: bool


class Verdict(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    CUT_OFF = "cut_off"
    TIMEOUT = "timeout"
    FAULT = "fault"


Grade = tuple[Verdict, float | None]  # a candidate's verdict and score


@dataclass(frozen=True, slots=True)
class Candidate:
    """A graded completion. The text is for the verifier and the records; training uses the ids."""

    completion: Completion
    text: str
    verdict: Verdict
    score: float | None = None  # from verifier.reward

    @property
    def reward(self) -> float:
        return float(self.verdict is Verdict.CORRECT) if self.score is None else self.score


@dataclass(slots=True)
class Group:
    """One draw of a problem. Two draws of the same problem are two groups."""

    draw: int
    problem: Problem
    prompt_ids: list[int]
    weights_version: int
    candidates: list[Candidate] = field(default_factory=list)
    chosen: list[int] = field(default_factory=list)  # indices of candidates; empty if dropped
    advantages: list[float] = field(default_factory=list)  # one for each chosen candidate
    rescued: bool = False

    @property
    def rewards(self) -> list[float]:
        return [candidate.reward for candidate in self.candidates]


@dataclass(frozen=True)
class Progress:
    """How far a run has come. Under lag, the next step's groups exist already."""

    step: int = 0
    next_groups: list[Group] = field(default_factory=list)


def mean_reward(groups: Sequence[Group]) -> float:
    rewards = [reward for group in groups for reward in group.rewards]
    return sum(rewards) / len(rewards)


def accuracy(groups: Sequence[Group]) -> float:
    verdicts = [candidate.verdict for group in groups for candidate in group.candidates]
    return verdicts.count(Verdict.CORRECT) / len(verdicts)
