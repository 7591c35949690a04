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
    # For each segment, the version of the weights that made it and its number of tokens. An engine leaves it empty.
    versions: list[tuple[int, int]] = field(default_factory=list)


class Verdict(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    TRUNCATED = "cut_off"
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
    weights_version: int  # the oldest that made any of its tokens
    candidates: list[Candidate] = field(default_factory=list)
    chosen: list[int] = field(default_factory=list)  # indices of candidates; empty if dropped
    advantages: list[float] = field(default_factory=list)  # one for each chosen candidate
    rescued: bool = False

    @property
    def rewards(self) -> list[float]:
        return [candidate.reward for candidate in self.candidates]


@dataclass(frozen=True, slots=True)
class Sample:
    """What a trainer sees of a candidate."""

    prompt_ids: list[int]
    completion: Completion
    advantage: float = 0.0
    in_loss: bool = False

    @property
    def input_ids(self) -> list[int]:
        """The last token is only predicted, so it never enters the model."""
        return self.prompt_ids + self.completion.token_ids[:-1]


@dataclass(slots=True)
class Draft:
    """A group whose step is still to come."""

    step: int
    group: Group
    # Those that are being generated: graded once they have ended. When all have, they join the group's candidates.
    answers: list[Completion | Candidate] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Probe:
    """An engine's answers to a made-up prompt, from the weights that it was last sent."""

    prompt_ids: list[int]
    completions: list[Completion]


@dataclass(frozen=True)
class Progress:
    """How far a run has come. Under lag, the answers of later steps have been begun."""

    step: int = 0
    next_groups: list[Group] = field(default_factory=list)  # what checkpoints of format 1 hold in place of drafts
    drafts: list[Draft] = field(default_factory=list)


def mean_reward(groups: Sequence[Group]) -> float:
    rewards = [reward for group in groups for reward in group.rewards]
    return sum(rewards) / len(rewards)


def accuracy(groups: Sequence[Group]) -> float:
    verdicts = [candidate.verdict for group in groups for candidate in group.candidates]
    return verdicts.count(Verdict.CORRECT) / len(verdicts)
