"""The records that flow between the stages of a step.

A `Sample` carries one completion from its request to the loss, and each stage fills in its own fields:

    stage        fills in                          status afterwards
    generate     completion, weight_versions       GENERATED, or still UNFINISHED after one segment of several
    reward       text, verdict, reward             GRADED
    select       in_loss
    advantages   advantage

An engine sees only a `Request`, and returns a `Completion`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    question: str
    answer: str  # the reference answer
    columns: dict[str, Any] = field(default_factory=dict, hash=False)  # the rest of its row, for verifier.reward


NO_PROBLEM = Problem("", "", "")


@dataclass(frozen=True, slots=True)
class Request:
    """One completion to generate. A temperature of 0 is greedy."""

    prompt_ids: list[int]
    seed: int
    temperature: float
    max_new_tokens: int


@dataclass(frozen=True, slots=True)
class Completion:
    """Generated tokens, each with the log-prob that the engine gave it."""

    token_ids: list[int]
    logprobs: list[float]
    finished: bool  # whether a stop token ended it. That token is the last of `token_ids`.


class SampleId(NamedTuple):
    """A sample's place in the run, from which its seed follows."""

    step: int  # the step that trains on it; negative in an evaluation
    group: int  # the number of its problem within that step
    candidate: int  # its number within the group


class Status(StrEnum):
    UNFINISHED = "unfinished"  # not begun, or a partial rollout that needs another segment
    GENERATED = "generated"
    GRADED = "graded"


class Verdict(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    TRUNCATED = "cut_off"  # it reached rollout.max_new_tokens, so it counts as wrong whatever it says
    TIMEOUT = "timeout"  # of the verifier
    FAULT = "fault"  # of the verifier


Grade = tuple[Verdict, float | None]  # a verdict, and the reward if a custom reward function gave one


@dataclass(slots=True)
class Sample:
    prompt_ids: list[int]
    completion: Completion
    advantage: float = 0.0
    in_loss: bool = False
    id: SampleId = SampleId(0, 0, 0)  # noqa: RUF009 - a tuple
    status: Status = Status.UNFINISHED
    problem: Problem = NO_PROBLEM
    # For each segment, the version of the weights that generated it and its number of tokens.
    weight_versions: list[tuple[int, int]] = field(default_factory=list)
    text: str = ""  # for the verifier and the records; training uses the token ids
    verdict: Verdict = Verdict.WRONG
    reward: float = 0.0

    @property
    def input_ids(self) -> list[int]:
        """The model's input. The last token is only predicted, so it is left out."""
        return self.prompt_ids + self.completion.token_ids[:-1]


@dataclass(slots=True)
class Group:
    """The candidate samples for one problem. If a step draws a problem twice, that makes two groups."""

    samples: list[Sample]
    selected: list[Sample] = field(default_factory=list)  # those to train on; none if the group is filtered out
    rescued: bool = False  # whether its first `group_size` candidates alone would have been filtered out

    @property
    def problem(self) -> Problem:
        return self.samples[0].problem

    @property
    def rewards(self) -> list[float]:
        return [sample.reward for sample in self.samples]


@dataclass(frozen=True)
class Progress:
    """What a checkpoint holds beside the trainer's state."""

    step: int = 0
    samples: list[Sample] = field(default_factory=list)  # under lag, those that have been begun for later steps


def group_samples(samples: Iterable[Sample]) -> list[Group]:
    in_order = sorted(samples, key=lambda sample: sample.id)
    return [Group(list(members)) for _, members in groupby(in_order, lambda sample: (sample.id.step, sample.id.group))]


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def mean_reward(samples: Sequence[Sample]) -> float:
    return sum(sample.reward for sample in samples) / len(samples)


def accuracy(samples: Sequence[Sample]) -> float:
    return sum(sample.verdict is Verdict.CORRECT for sample in samples) / len(samples)
