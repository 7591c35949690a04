"""Generates the steps' groups, round by round as the schedule says."""

from reasoning_grpo.algorithm.schedule import Round
from reasoning_grpo.config import Config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.distributed.channel import Channel
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.records import Draft, Group
from reasoning_grpo.rollout.dealing import Dealer
from reasoning_grpo.rollout.drafts import add_segments, begin_drafts, select, top_up, unfinished_answers
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.sampler import Assignment
from reasoning_grpo.rollout.tail import Tail


class Rounds:
    """Every rank calls every method. Only the first has any drafts, so an engine keeps nothing between rounds."""

    def __init__(
        self, config: Config, channel: Channel, environment: Environment, dealer: Dealer, timer: PhaseTimer
    ) -> None:
        self._config, self._channel, self._environment, self._dealer, self._timer = (
            config,
            channel,
            environment,
            dealer,
            timer,
        )
        self._schedule = config.rollout.schedule
        self._underway: list[Draft] | None = None
        self.drafts: list[Draft] = []  # of the steps that are still to train, oldest first
        self.last_step: int | None = None  # if it is known that no later one will ever come
        self.tail = Tail(config.system.engine_sequences)  # of the latest step

    def groups(self, step: int, order: ProblemOrder) -> list[Group]:
        """Make the rounds of the newest weights. One that only later steps need is left underway, until `finish`."""
        self.tail = Tail(self._config.system.engine_sequences)
        for segments in self._schedule.rounds(version=step - 1):
            self.finish()
            self._start(segments, order)
        # An engine that shares its device sleeps during the update, so its round must end first.
        if not (self._schedule.overlaps_training and self._config.system.rollout_ranks):
            self.finish()
        groups = [draft.group for draft in self.drafts if draft.step == step]
        self.drafts = [draft for draft in self.drafts if draft.step > step]
        return groups

    def finish(self) -> None:
        """Wait for the round that is underway, if there is one."""
        while (drafts := self._underway) is not None:
            self._underway, segments = None, self._dealer.collect(self.tail)
            with self._timer.phase("selection"):
                for group in add_segments(drafts, segments):
                    select(group, self._config)
            if self._config.selection.min_candidates:
                self._top_up(drafts)

    def _start(self, segments: Round, order: ProblemOrder) -> None:
        newest = max(segments)
        with self._dealer.waiting():
            if self._channel.rank == 0 and (self.last_step is None or newest <= self.last_step):
                answers = self._config.selection.at_a_time
                self.drafts += begin_drafts(newest, order.problems(newest), self._environment, answers)
        self._deal([draft for draft in self.drafts if draft.step in segments])

    def _top_up(self, drafts: list[Draft]) -> None:
        with self._dealer.waiting():
            lacking = top_up(drafts, self._config)
            (count,) = self._channel.all_reduce_sum([len(lacking)])
        if count:
            self._deal(lacking)

    def _deal(self, drafts: list[Draft]) -> None:
        with self._dealer.waiting():
            answers = unfinished_answers(drafts, self._config.seed or 0)
        self._dealer.deal(Assignment(answers, self._config.rollout.temperature, self._schedule.segment_tokens))
        self._underway = drafts
