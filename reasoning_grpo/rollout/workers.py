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
        self.timer = timer
        self._shared = job.trains and job.generates
        self.layout = layout
        engines = job.gather((sampler.engine.name, getattr(sampler.engine, "precisions", {})) if sampler else None)
        self._generating_ranks = sum(map(bool, engines))
        self.engine_name, self.engine_precisions = next(filter(None, engines))

    def generate(self, step: int, problems: Sequence[Problem]) -> list[Group]:
        """This rank's part of a step's groups, for `collect`."""
        return self._sampler.sample(step, self._own_draws(problems)) if self._sampler else []

    def collect(self, own: list[Group]) -> list[Group]:
        """Wait for every worker's groups."""
        with self.timer.phase("generation" if self._shared else "waiting"):
            speaks = own and self._job.rank % self.layout.ranks == 0  # an engine's ranks all hold the same
            parts = filter(None, self._job.gather(own if speaks else None))
            return sorted((group for part in parts for group in part), key=lambda group: group.draw)

    def evaluate(self, problems: Sequence[Problem]) -> list[Group]:
        with self.timer.phase("evaluation"):
            return self.collect(self._sampler.answer_greedily(self._own_draws(problems)) if self._sampler else [])

    def sleep(self) -> None:
        """Leave shared devices to the trainer until the next `publish`."""
        if self._sampler and self._shared:
            with self.timer.phase("generation"):
                self._sampler.engine.sleep()

    def publish(self, weights: WeightStream, version: int) -> None:
        link = self._job.weight_link
        with self.timer.phase("weight_sync"):
            if self._sampler:
                self._sampler.load_weights(link.receive() if link else weights, version)
            elif link:
                link.send(weights)
            else:
                deque(weights, maxlen=0)  # reading the stream lends this rank's shards to the sender

    def barrier(self) -> None:
        self._job.barrier()

    def lap(self) -> dict[str, float]:
        """The step's seconds by phase, and the whole job's counts. Separate workers' phases are the slowest one's."""
        job, timer = self._job, self.timer
        with timer.phase("weight_sync"):  # other ranks may still be loading
            own = [timer.counts["generated_tokens"], timer.counts["engine_seconds"], timer.compilations]
            tokens, engine_seconds, compilations = job.everyone.total(own)
            peak, *slowest = job.everyone.most([job.peak_memory_gib(), *map(timer.lap().__getitem__, ROLLOUT_PHASES)])
        seconds = timer.lap() | ({} if self._shared else dict(zip(ROLLOUT_PHASES, slowest, strict=True)))
        return {f"{phase}_seconds": value for phase, value in seconds.items()} | {
            "engine_seconds": engine_seconds / self._generating_ranks,
            "generated_tokens": round(tokens / self.layout.ranks),
            "compilations": round(compilations),
            "peak_memory_gib": peak,
        }

    def close(self) -> None:
        self._job.barrier()
        if self._sampler:
            self._sampler.engine.close()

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
