"""The rollout workers of a whole job, as the loop sees them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.distributed.shards import ShardedWeights
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.distributed.weight_sync import WeightSync
from reasoning_grpo.records import Group, Problem, accuracy
from reasoning_grpo.rollout.sampler import Draws, Sampler, Team
from reasoning_grpo.runs.phases import ROLLOUT_PHASES, PhaseTimer


class Workers:
    """Every rank calls every method. Only the first is given the problems, and only it gets the groups."""

    def __init__(self, job: Job, layout: Layout, sampler: Sampler | None, timer: PhaseTimer) -> None:
        self._job = job
        self._sampler = sampler  # a rank that only trains has none
        self._shared = job.trains and job.generates
        self._sync: WeightSync | None = None
        self._speaks = False  # for its team
        self.layout = layout
        self.timer = timer
        own: Any = sampler and sampler.engine
        traits: Any = own and (own.name, getattr(own, "precisions", {}), getattr(own, "takes_own_experts", False))
        self.engine_name, self.engine_precisions, self._takes_own_experts = job.gather(traits)[-1]

    def plan_sync(self, model_folder: Path, bucket_mib: float) -> None:
        layout = self.layout if self._takes_own_experts else replace(self.layout, engine=EngineLayout())
        self._sync = WeightSync(self._job, plan_transfers(model_folder, layout, self._job.dtype, bucket_mib))

    def generate(self, step: int, problems: Sequence[Problem]) -> list[Group]:
        """This rank's part of a step's groups, for `collect`."""
        share = self._deal(problems)
        return self._sampler.sample(step, *share) if self._sampler and share else []

    def collect(self, own: list[Group]) -> list[Group]:
        """Wait for every worker's groups."""
        with self._waiting():
            # The ranks of an engine hold the same groups, and so do the engines of a team.
            parts = self._job.everyone.collect(own if self._speaks else [], self.layout.engines)
            return sorted((group for part in parts for group in part), key=lambda group: group.draw)

    def evaluate(self, problems: Sequence[Problem], samples: int | None = None) -> list[Group]:
        with self.timer.phase("evaluation"):
            share = self._deal(problems)
            return self.collect(self._sampler.answer(*share, samples) if self._sampler and share else [])

    def accuracy(self, answers: Sequence[Group]) -> float:
        """The first rank's, for all."""
        with self.timer.phase("evaluation"):
            return self._job.everyone.total([accuracy(answers) if answers else 0])[0]

    def sleep(self) -> None:
        """Leave shared devices to the trainer until the next `publish`."""
        if self._sampler and self._shared:
            with self.timer.phase("generation"):
                self._sampler.engine.sleep()

    def publish(self, weights: ShardedWeights | None, version: int) -> None:
        assert self._sync
        with self.timer.phase("weight_sync"):
            self._sync.run(
                weights, version, partial(self._sampler.load_weights, version=version) if self._sampler else None
            )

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
            "engine_seconds": engine_seconds / len(self.layout.generators),
            "generated_tokens": round(tokens / self.layout.engine.ranks),
            "compilations": round(compilations),
            "peak_memory_gib": peak,
        }

    def close(self) -> None:
        self._job.barrier()
        if self._sampler:
            self._sampler.engine.close()

    def _deal(self, problems: Sequence[Problem]) -> tuple[Draws, Team] | None:
        channel, layout = self._job.everyone, self.layout
        with self._waiting():
            dealt = {rank: layout.deal(rank, len(problems)) for rank in layout.generators if self._job.leads}
            parts = {rank: ([(draw, problems[draw]) for draw in draws], team) for rank, (draws, team) in dealt.items()}
            if not (share := channel.scatter(parts, layout.generators)):
                return None
        draws, team = share
        self._speaks = team[0] == channel.rank
        return draws, Team(
            team.index(channel.rank), len(team), lambda own: channel.exchange(dict.fromkeys(team, own), team)
        )

    def _waiting(self) -> AbstractContextManager[None]:
        return self.timer.phase("generation" if self._shared else "waiting")
