"""Deals answers to the engines, and brings their segments back to the first rank."""

from contextlib import AbstractContextManager
from dataclasses import replace

from reasoning_grpo.distributed.channel import Channel
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.records import Candidate, Completion
from reasoning_grpo.rollout.sampler import Assignment, Reply, Sampler
from reasoning_grpo.rollout.tail import Tail


class Dealer:
    """Every rank calls `deal`, and later `collect`. Only the first has the answers, and only it gets the segments."""

    def __init__(self, channel: Channel, layout: Layout, sampler: Sampler | None, timer: PhaseTimer) -> None:
        self._channel, self._layout, self._sampler, self._timer = channel, layout, sampler, timer
        self._own = Reply([], [], 0.0)

    def deal(self, whole: Assignment) -> None:
        """A rank that generates spends the round in this call. One that only trains goes on at once."""
        channel, layout = self._channel, self._layout
        with self.waiting():
            shares = [replace(whole, answers=answers) for answers in layout.deal(whole.answers)]
            own = channel.scatter(dict(zip(layout.engines, shares, strict=True)), layout.engines)
            if not self._sampler:
                return
            own = channel.broadcast(own, layout.engine_peers(channel.rank))
        assert own
        self._own = self._sampler.extend(own)

    def collect(self, tail: Tail | None = None) -> list[Completion | Candidate]:
        """Wait for every engine. The segments are in the order of the answers that were dealt."""
        with self.waiting():
            replies = self._channel.gather(self._own, self._layout.engines)
        if tail and replies:
            tail.add(replies)
        return self._layout.undeal([reply.segments for reply in replies])

    def waiting(self) -> AbstractContextManager[None]:
        return self._timer.phase("waiting" if self._layout.rollout_ranks else "generation")
