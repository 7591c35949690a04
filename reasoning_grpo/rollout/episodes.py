"""Episodes: the model and an environment take turns, and one flat transcript holds the tokens of both.

    engine.submit ─▶ engine.step ─▶ responder.send ─▶ responder.receive ─▶ append the reply's tokens
         ▲                                                                          │
         └──────── until no reply comes, or the segment or rollout.max_new_tokens is full ◀──┘

Replies count toward a segment and toward rollout.max_new_tokens as sampled tokens do, so the schedule holds for both.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from reasoning_grpo.algorithm.seeds import sample_seed, segment_seed, turn_seed
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.records import Completion, Problem, Request, Sample, Status, Turn
from reasoning_grpo.rollout.engine import Session

# Batches change the rounding, so a run repeats bit for bit only if the engine waits for each reply. In a segment, it
# waits this long in all, and this share of its own time besides. After that it goes on with the other episodes.
PATIENCE_SECONDS, PATIENCE_SHARE = 2.0, 0.25
ReplyIds = list[int] | None  # None ends the episode
CheckCompletions = Callable[[Sequence[Request], list[Completion]], list[Completion]]


class Responder(Protocol):
    """The environment's side of the episodes of one segment, which it knows by their numbers."""

    def prompts(self, problems: Sequence[Problem]) -> list[list[int]]:
        """Return each problem's prompt, with whatever the environment adds to it."""

    def turn_end(self, sample: Sample) -> int:
        """Return the length of the completion at which its current turn ends without a stop token."""

    def send(self, episodes: dict[int, Sample]) -> None:
        """Ask for a reply to the last of each sample's `turns`."""

    def receive(self, seconds: float, enough: float) -> dict[int, ReplyIds]:
        """Wait so long at most, until `enough` replies or all have come. Fill in their turns, and return their ids."""

    def forget(self) -> None:
        """Drop all state, at the end of the segment."""


class Segment:
    """Extends episodes by one segment. It appends to each sample's completion, and marks those that end."""

    def __init__(
        self,
        samples: Sequence[Sample],
        responder: Responder,
        limits: Sequence[int],  # of each whole completion
        segment_tokens: int,
        run_seed: int,
        temperature: float,
    ) -> None:
        self._samples, self._responder, self._limits, self._temperature = samples, responder, limits, temperature
        self._seeds = [segment_seed(sample_seed(run_seed, one.id), len(one.weight_versions)) for one in samples]
        self._ends = [
            min(len(sample.completion.token_ids) + segment_tokens, limit)
            for sample, limit in zip(samples, limits, strict=True)
        ]
        self._requests: dict[int, Request] = {}  # that the engine is working on
        self._unanswered = 0  # turns that the environment is working on
        self.engine_seconds = self._waited_seconds = 0.0

    @property
    def max_lengths(self) -> list[int]:
        return [len(sample.prompt_ids) + end for sample, end in zip(self._samples, self._ends, strict=True)]

    def run(self, session: Session, check: CheckCompletions) -> None:
        for episode in range(len(self._samples)):
            self._continue(episode, session)
        while self._requests or self._unanswered:
            start = time.perf_counter()
            ended = session.step() if self._requests else None
            self.engine_seconds += time.perf_counter() - start
            self._require_protocol(ended)
            if ended:
                episodes = sorted(ended)
                requests = [self._requests.pop(episode) for episode in episodes]
                self._take(episodes, check(requests, [ended[episode] for episode in episodes]), session)
            if self._unanswered:
                for episode, reply_ids in sorted(self._replies(engine_is_idle=ended is None).items()):
                    self._answer(episode, reply_ids, session)
        self._responder.forget()

    def _require_protocol(self, ended: dict[int, Completion] | None) -> None:
        fix = "reasoning_grpo/rollout/engine.py says what a session must do."
        if ended is None and not self._unanswered:
            raise RunFailed(f"The engine's session has nothing to do, but owes {len(self._requests)} turns.", fix)
        if ended and not ended.keys() <= self._requests.keys():
            raise RunFailed("The engine's session returned a turn that nobody asked for.", fix)

    def _replies(self, engine_is_idle: bool) -> dict[int, ReplyIds]:
        if engine_is_idle:
            return self._responder.receive(math.inf, enough=1)
        patience = PATIENCE_SECONDS + PATIENCE_SHARE * self.engine_seconds - self._waited_seconds
        start = time.perf_counter()
        replies = self._responder.receive(max(patience, 0), enough=math.inf)
        self._waited_seconds += time.perf_counter() - start
        return replies

    def _take(self, episodes: list[int], completions: list[Completion], session: Session) -> None:
        """Append what the engine has sampled, and send the turns that have ended to the environment."""
        ended = {}
        for episode, completion in zip(episodes, completions, strict=True):
            sample = self._samples[episode]
            sample.completion.token_ids.extend(completion.token_ids)
            sample.completion.logprobs.extend(completion.logprobs)
            length = len(sample.completion.token_ids)
            if completion.finished or length == self._responder.turn_end(sample) < self._limits[episode]:
                sample.turns.append(Turn(sample.open_tokens))
                ended[episode] = sample
            else:
                self._continue(episode, session)
        self._unanswered += len(ended)
        if ended:
            self._responder.send(ended)

    def _answer(self, episode: int, reply_ids: ReplyIds, session: Session) -> None:
        sample = self._samples[episode]
        self._unanswered -= 1
        if reply_ids is None:
            sample.completion = Completion(sample.completion.token_ids, sample.completion.logprobs, finished=True)
            if sample.status is Status.UNFINISHED:  # or the environment has graded it
                sample.status = Status.GENERATED
            session.release(episode)
        else:
            sample.pending_reply = reply_ids
            self._continue(episode, session)

    def _continue(self, episode: int, session: Session) -> None:
        """Append as much of the pending reply as fits, and ask the engine for more tokens if there is room."""
        sample, end = self._samples[episode], self._ends[episode]
        token_ids = sample.completion.token_ids
        if fitting := sample.pending_reply[: end - len(token_ids)]:
            token_ids.extend(fitting)
            sample.completion.logprobs.extend([0.0] * len(fitting))
            sample.turns[-1].reply_tokens += len(fitting)
            sample.pending_reply = sample.pending_reply[len(fitting) :]

        if len(token_ids) < end:
            seed = turn_seed(self._seeds[episode], turn=len(sample.turns))
            room = min(end, self._responder.turn_end(sample)) - len(token_ids)
            self._requests[episode] = Request(sample.prompt_ids + token_ids, seed, self._temperature, room)
            session.submit(episode, self._requests[episode])
            return
        session.release(episode)
        if end == self._limits[episode]:  # truncated, within a turn or within a reply
            if sample.open_tokens:
                sample.turns.append(Turn(sample.open_tokens))
            sample.status, sample.pending_reply = Status.GENERATED, []
