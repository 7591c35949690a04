"""The rollout workers of a whole job, as the loop sees them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from reasoning_grpo.distributed.channel import TIMEOUT
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.models.weights import WeightStream
from reasoning_grpo.records import Group, Problem, Verdict
from reasoning_grpo.rollout.sampler import Draws, Sampler
from reasoning_grpo.runs.phases import ROLLOUT_PHASES, PhaseTimer
from reasoning_grpo.verifier.extraction import Extraction
from reasoning_grpo.verifier.grading import Pair, Verifier


class Workers:
    """Every rank calls every method. A rank that only trains has no sampler."""

    def __init__(self, job: Job, sampler: Sampler | None, layout: EngineLayout, timer: PhaseTimer) -> None:
        self._job = job
        self._sampler = sampler
        self._timer = timer
        self._shared = job.trains and job.generates
        self.layout = layout
        self.engine_name = job.gather(sampler.engine.name if sampler else "")[-1]

    def generate(self, step: int, problems: Sequence[Problem]) -> list[Group]:
        """This rank's part of a step's groups, for `collect`."""
        return self._sampler.sample(step, self._own_draws(problems)) if self._sampler else []

    def collect(self, own: list[Group]) -> list[Group]:
        """Wait for every worker's groups."""
        with self._timer.phase("generation" if self._shared else "waiting"):
            speaks = own and self._job.rank % self.layout.ranks == 0  # an engine's ranks all hold the same
            parts = filter(None, self._job.gather(own if speaks else None))
            return sorted((group for part in parts for group in part), key=lambda group: group.draw)

    def evaluate(self, problems: Sequence[Problem]) -> list[Group]:
        with self._timer.phase("evaluation"):
            return self.collect(self._sampler.answer_greedily(self._own_draws(problems)) if self._sampler else [])

    def sleep(self) -> None:
        """Leave shared devices to the trainer until the next `publish`."""
        if self._sampler and self._shared:
            with self._timer.phase("generation"):
                self._sampler.engine.sleep()

    def publish(self, weights: WeightStream, version: int) -> None:
        link = self._job.weight_link
        with self._timer.phase("weight_sync"):
            if self._sampler:
                self._sampler.load_weights(link.receive() if link else weights, version)
            elif link:
                link.send(weights)
            else:
                deque(weights, maxlen=0)  # reading the stream lends this rank's shards to the sender

    def barrier(self) -> None:
        self._job.barrier()

    def lap(self) -> dict[str, float]:
        """This rank's seconds by phase. Those of separate workers are the slowest one's."""
        if self._shared:
            return self._timer.lap()
        with self._timer.phase("weight_sync"):  # the workers may still be loading
            laps = self._job.gather(self._timer.lap() if self._sampler else None)
        slowest = max(filter(None, laps), key=lambda lap: sum(lap[phase] for phase in ROLLOUT_PHASES))
        return self._timer.lap() | {phase: slowest[phase] for phase in ROLLOUT_PHASES}

    def _own_draws(self, problems: Sequence[Problem]) -> Draws:
        engine, engines = self._job.rank // self.layout.ranks, self._job.ranks // self.layout.ranks
        return list(enumerate(problems))[engine::engines]


class PeerGrading:
    """The ranks of one engine split its answers and share the verdicts.

    Were one to time out where another did not, they could ask for different candidates, and hang.
    """

    def __init__(self, verifier: Verifier, peers: int) -> None:
        self._verifier = verifier
        self._peers = peers
        self._group, _ = dist.new_subgroups(peers, backend="gloo", timeout=TIMEOUT)

    def grade(self, cases: Sequence[Pair], extraction: Extraction) -> list[Verdict]:
        peers = self._peers
        parts: list[Any] = [None] * peers
        own = self._verifier.grade(cases[dist.get_rank(self._group) :: peers], extraction)
        dist.all_gather_object(parts, own, group=self._group)
        return [parts[index % peers][index // peers] for index in range(len(cases))]
