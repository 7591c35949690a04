"""The rollout workers of a whole job, as the loop sees them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reasoning_grpo.activity import ROLLOUT_PHASES
from reasoning_grpo.algorithm.seeds import evaluation_step
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.devices import PeakMemory
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.distributed.shards import ShardedWeights
from reasoning_grpo.distributed.transfer_plan import ExpertRound, plan_transfers
from reasoning_grpo.distributed.weight_sync import WeightSync
from reasoning_grpo.records import Group, Probe, Problem, accuracy
from reasoning_grpo.rollout.dealing import Dealer
from reasoning_grpo.rollout.drafts import add_segments, begin_drafts, unfinished_answers
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.probe import probe_requests
from reasoning_grpo.rollout.rounds import Rounds
from reasoning_grpo.rollout.sampler import Assignment, Sampler


class Workers:
    """Every rank calls every method. Only the first is given the problems, and only it gets the answers."""

    def __init__(
        self,
        config: Config,
        job: Job,
        layout: Layout,
        environment: Environment,
        sampler: Sampler | None,
        timer: PhaseTimer,
    ) -> None:
        self._config, self._job, self._environment = config, job, environment
        self._sampler = sampler  # a rank that only trains has none
        self._shared = job.trains and job.generates
        self._sync: WeightSync | None = None
        self._dealer = Dealer(job.everyone, layout, sampler, timer)
        self.rounds = Rounds(config, job.everyone, environment, self._dealer, timer)
        self.layout = layout
        self.timer = timer
        self.memory = PeakMemory(job.device)
        self.engine = sampler.engine if sampler else None
        own: Any = self.engine
        traits: Any = own and (own.name, getattr(own, "precisions", {}), getattr(own, "takes_own_experts", False))
        self.engine_name, self.engine_precisions, self._takes_own_experts = job.everyone.all_gather(traits)[-1]

    def plan_sync(self, model_folder: Path, bucket_mib: float) -> None:
        layout = self.layout if self._takes_own_experts else replace(self.layout, engine=EngineLayout())
        job, plan = self._job, plan_transfers(model_folder, layout, self._job.dtype, bucket_mib)
        self._sync = WeightSync(job, plan)
        if layout.rollout_ranks:
            with getattr(self.engine, "shared_connections", nullcontext)():
                if any(isinstance(transfer, ExpertRound) for transfer in plan.transfers):
                    job.everyone.connect(job.device)
                if job.feed:
                    job.feed.connect(job.device)

    def probe(self, step: int) -> list[Probe]:
        """One from each engine. Without lag there is none, since the step's own answers serve the guard."""
        if not self._config.rollout.max_lag:
            return []
        with self.timer.phase("weight_sync"):
            own = Probe([], [])
            if self._sampler:
                precision = "bfloat16" if self.engine_precisions else self._job.precision
                requests = probe_requests(self._config, self._environment, step, precision)
                own = Probe(requests[0].prompt_ids, self._sampler.engine.generate(requests))
            return self._job.everyone.gather(own, self.layout.engines)

    def evaluate(self, problems: Sequence[Problem], samples: int | None = None, step: int = 0) -> list[Group]:
        """Greedily, or so many times at the training's temperature. Each answer is made whole, by one version."""
        rollout = self._config.rollout
        with self.timer.phase("evaluation"):
            drafts = begin_drafts(evaluation_step(step), problems, self._environment, samples or 1)
            answers = unfinished_answers(drafts, self._config.seed or 0)
            self._dealer.deal(Assignment(answers, rollout.temperature if samples else 0.0, rollout.max_new_tokens))
            return add_segments(drafts, self._dealer.collect())

    def accuracy(self, answers: Sequence[Group]) -> float:
        """The first rank's, for all."""
        with self.timer.phase("evaluation"):
            return self._job.everyone.all_reduce_sum([accuracy(answers) if answers else 0])[0]

    def sleep(self) -> None:
        """Leave shared devices to the trainer until the next `publish`."""
        if self.engine and self._shared and self.layout.engine.sleeps:
            with self.timer.phase("generation"):
                self.engine.sleep()
                self.memory.start_phase(released_bytes=getattr(self.engine, "released_bytes", 0))

    def publish(self, weights: ShardedWeights | None, version: int) -> None:
        assert self._sync
        self.memory.start_phase()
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
            (compilations,) = job.everyone.all_reduce_sum([timer.compilations])
            peak, *slowest = job.everyone.all_reduce_max(
                [self.memory.gib(), *map(timer.lap().__getitem__, ROLLOUT_PHASES)]
            )
        seconds = timer.lap() | ({} if self._shared else dict(zip(ROLLOUT_PHASES, slowest, strict=True)))
        phases = {f"{phase}_seconds": value for phase, value in seconds.items()}
        return phases | self.rounds.tail.figures() | {"compilations": round(compilations), "peak_memory_gib": peak}

    def close(self) -> None:
        self._job.barrier()
        if self._sampler:
            self._sampler.engine.close()
