"""The records that flow between the stages of a step.

A `Sample` carries one completion from its request to the loss, and each stage fills in its own fields:

    stage        fills in                          status afterwards
    generate     completion, weight_versions       GENERATED, or still UNFINISHED after one segment of several
    reward       text, verdict, reward             GRADED
    select       in_loss
    advantages   advantage

An engine sees only a `Request`, and returns a `Completion`.

Under environment.name a sample is an episode. Its completion is then a flat transcript of the model's turns and the
environment's replies, and `turns` says which tokens are whose. Only `split_turns` of it reach a trainer.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    question: str
    answer: str  # the reference answer
    columns: dict[str, Any] = field(default_factory=dict, hash=False)  # the rest of its row, for custom code


NO_PROBLEM = Problem("", "", "")
Message = dict[str, Any]  # a role and its content, as chat templates take them


def messages_of(question: str) -> list[Message]:
    """Return a question's messages. A question of several is their JSON, so that ids and hashes cover them all."""
    if question.startswith('[{"role": '):
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            messages = json.loads(question)
            are_text = all(isinstance(message[name], str) for message in messages for name in ("role", "content"))
            if are_text and len(messages) > 1 and messages[-1]["role"] == "user":
                return messages
    return [{"role": "user", "content": question}]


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


class ToolCall(NamedTuple):
    name: str  # empty if the call is malformed
    arguments: str  # a JSON object


@dataclass(slots=True)
class Turn:
    """What the model wrote up to a stop token, and what the environment replied."""

    tokens: int  # that the model sampled
    reply_tokens: int = 0  # that follow them in the transcript, the chat template's included
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)  # one per call, or one from `respond`; none if the episode ended
    errors: int = 0  # calls that failed, or 1 if the environment did


def transcript_length(turns: Iterable[Turn]) -> int:
    return sum(turn.tokens + turn.reply_tokens for turn in turns)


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
    TIMEOUT = "timeout"  # of the verifier or the environment
    FAULT = "fault"  # likewise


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
    turns: list[Turn] = field(default_factory=list)  # of an episode. A reply's tokens have log-probs of 0.
    pending_reply: list[int] = field(default_factory=list)  # the part of a reply that belongs to later segments

    @property
    def sampled_tokens(self) -> int:
        """The completion's length without the replies."""
        return len(self.completion.token_ids) - sum(turn.reply_tokens for turn in self.turns)

    @property
    def open_tokens(self) -> int:
        """How many tokens the model has sampled since the last of `turns` and its reply."""
        return len(self.completion.token_ids) - transcript_length(self.turns)

    @property
    def last_turn_ids(self) -> list[int]:
        """What the model wrote last. Without an environment, that is the whole completion."""
        token_ids = self.completion.token_ids
        if not self.turns:
            return token_ids
        end = len(token_ids) - self.turns[-1].reply_tokens
        return token_ids[end - self.turns[-1].tokens : end]

    @property
    def input_ids(self) -> list[int]:
        """The model's input. The last token is only predicted, so it is left out."""
        return self.prompt_ids + self.completion.token_ids[:-1]


@dataclass(slots=True)
class Group:
    """The candidate samples for one problem. If a step takes a problem twice, that makes two groups."""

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


def split_turns(sample: Sample) -> list[Sample]:
    """Return an ordinary sample for each turn, whose prompt is everything before it. So replies are prompt tokens."""
    if not sample.turns:
        return [sample]
    whole, start, parts = sample.completion, 0, []
    for turn in [*sample.turns, Turn(sample.open_tokens)]:
        stop, finished = start + turn.tokens, whole.finished or bool(turn.reply_tokens)
        if turn.tokens:  # a segment may hold none of a turn
            completion = Completion(whole.token_ids[start:stop], whole.logprobs[start:stop], finished)
            prompt_ids = sample.prompt_ids + whole.token_ids[:start]
            parts.append(replace(sample, prompt_ids=prompt_ids, completion=completion, turns=[]))
        start = stop + turn.reply_tokens
    return parts


def turns_of(samples: Iterable[Sample]) -> list[Sample]:
    return [turn for sample in samples for turn in split_turns(sample)]


def group_samples(samples: Iterable[Sample]) -> list[Group]:
    in_order = sorted(samples, key=lambda sample: sample.id)
    return [Group(list(members)) for _, members in groupby(in_order, lambda sample: (sample.id.step, sample.id.group))]


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def mean_reward(samples: Sequence[Sample]) -> float:
    return sum(sample.reward for sample in samples) / len(samples)


def accuracy(samples: Sequence[Sample]) -> float:
    return sum(sample.verdict is Verdict.CORRECT for sample in samples) / len(samples)
