"""The rollout manager: it sends samples to the rollout workers, gathers them, and gives the engines new weights.

Generation proceeds in waves. A wave begins the samples of one step, and gives every unfinished sample one more
segment. By default a completion is a single segment, so a step is exactly one wave.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from reasoning_grpo.activity import ROLLOUT_PHASES
from reasoning_grpo.algorithm.seeds import evaluation_step
from reasoning_grpo.algorithm.selection import select_candidates
from reasoning_grpo.config import Config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.distributed.devices import PeakMemory
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.shards import ShardedWeights
from reasoning_grpo.distributed.timer import PhaseTimer
from reasoning_grpo.distributed.weight_sync import WeightSync
from reasoning_grpo.records import Completion, Group, Problem, Sample, SampleId, Status, group_samples
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.utilization import EngineUtilization
from reasoning_grpo.rollout.worker import RolloutWorker, last_segment, merge_segment, without_logprobs


class RolloutManager:
    """Every rank calls every method. Only rank 0 keeps samples between waves, so a worker has no state to save."""

    def __init__(
        self,
        config: Config,
        job: Job,
        layout: Layout,
        environment: Environment,
        worker: RolloutWorker | None,  # None on a rank that only trains
        weight_sync: WeightSync | None,  # None if the weights never change
    ) -> None:
        self._config, self._layout, self._environment, self._weight_sync = config, layout, environment, weight_sync
        self._schedule = config.rollout.schedule
        # Whether a step needs nothing from its own wave, so that disaggregated workers generate during its update.
        self.overlaps_training = self._schedule.overlaps_training and bool(layout.rollout_ranks)
        self.job, self.worker = job, worker
        self.samples: dict[SampleId, Sample] = {}  # begun, and not yet trained on
        self.timer, self.memory = PhaseTimer(job.device), PeakMemory(job.device)
        self.utilization = EngineUtilization(config.system.engine_sequences)

    def start_step(self) -> None:
        self.timer.start_step()
        self.utilization = EngineUtilization(self._config.system.engine_sequences)

    def generate(self, step: int, problems: ProblemOrder) -> list[Sample]:
        """Start the wave of the newest weights, and return this rank's shard of it with the new tokens.

        Under lag the first step has earlier waves too, which fill the pipeline. Those run to their end here.
        """
        # A wave is named here by the step that it begins, which is the newest of its steps.
        *earlier, newest = (max(steps) for steps in self._schedule.waves(version=step - 1))
        for begun_step in earlier:
            self.compute_rewards(shard := self._start_wave(begun_step, problems))
            self.gather(shard)
        return self._start_wave(newest, problems)

    def compute_rewards(self, shard: Sequence[Sample]) -> None:
        """Grade the completions that have ended, on the rank that generated them."""
        if self.worker:
            with self.timer.phase("verification"):
                self._environment.compute_rewards([sample for sample in shard if sample.status is Status.GENERATED])

    def gather(self, shard: Sequence[Sample]) -> None:
        """Bring every worker's shard of a wave to rank 0. Under selection.min_candidates, generate more if needed."""
        updated = self._merge(shard, self.samples, self.utilization)
        while self._config.selection.min_candidates:
            with self._waiting():
                extra = self._add_candidates({(sample.id.step, sample.id.group) for sample in updated})
                if not self.job.broadcast(bool(extra)):
                    return
            self.compute_rewards(shard := self._dispatch(extra))
            updated = self._merge(shard, self.samples, self.utilization)

    def take_groups(self, step: int) -> list[Group]:
        """Remove the step's graded samples from those that rank 0 keeps, and return them as groups."""
        return group_samples([self.samples.pop(key) for key in list(self.samples) if key.step == step])

    def sleep(self) -> None:
        """Free the memory of a colocated engine until the next `sync_weights`."""
        if self.worker and self.job.trains and self._layout.engine.sleeps:
            with self.timer.phase("generation"):
                self.worker.engine.sleep()
                self.memory.start_phase(released_bytes=self.worker.extras.released_bytes)

    def sync_weights(self, weights: ShardedWeights | None, version: int) -> None:
        """Stream the trainers' weights to every engine. Their last wave must have been gathered."""
        assert self._weight_sync
        self.memory.start_phase()
        with self.timer.phase("weight_sync"):
            load = partial(self.worker.load_weights, version=version) if self.worker else None
            self._weight_sync.run(weights, version, load)

    def evaluate(self, problems: Sequence[Problem], per_problem: int | None = None, step: int = 0) -> list[Sample]:
        """Return graded samples on rank 0: one greedy completion per problem, or else so many sampled ones."""
        with self.timer.phase("evaluation"):
            samples = self._new_samples(evaluation_step(step), problems, per_problem or 1)
            temperature = self._config.rollout.temperature if per_problem else 0.0
            return self.complete(list(samples.values()), temperature, self._config.rollout.max_new_tokens)

    def complete(self, samples: list[Sample], temperature: float, segment_tokens: int) -> list[Sample]:
        """Extend rank 0's samples by one segment outside any wave, grade those that end, and return them."""
        self.compute_rewards(shard := self._dispatch(samples, temperature, segment_tokens))
        self._merge(shard, {sample.id: sample for sample in samples})
        return samples

    def probe(self, step: int) -> list[list[Sample]]:
        """Return each engine's probe on rank 0. Without lag there is none: the guard uses the step's own samples."""
        if not self._config.rollout.max_lag:
            return []
        with self.timer.phase("weight_sync"):
            return self.job.everyone.gather(self.worker.probe(step) if self.worker else [], self._layout.engines)

    def performance_metrics(self) -> dict[str, float]:
        """Return the step's time by phase, its engine utilization and its peak memory, over the whole job."""
        everyone, timer = self.job.everyone, self.timer
        with timer.phase("weight_sync"):  # other ranks may still be loading
            (compilations,) = everyone.all_reduce_sum([timer.compilations])
            local = [timer.seconds()[phase] for phase in ROLLOUT_PHASES]
            peak_gib, *slowest = everyone.all_reduce_max([self.memory.gib(), *local])
        seconds = timer.seconds()
        if self._layout.rollout_ranks:  # rank 0 does not generate, so report the slowest worker
            seconds |= zip(ROLLOUT_PHASES, slowest, strict=True)
        phases = {f"{phase}_seconds": value for phase, value in seconds.items()}
        return phases | self.utilization.metrics() | {"compilations": round(compilations), "peak_memory_gib": peak_gib}

    def close(self) -> None:
        self.job.barrier()
        if self.worker:
            self.worker.engine.close()

    def _start_wave(self, begun_step: int, problems: ProblemOrder) -> list[Sample]:
        with self._waiting():
            if self.job.is_main:  # even past max_steps, so that the timed work does not depend on max_steps
                per_problem = self._config.selection.candidates_at_a_time
                self.samples |= self._new_samples(begun_step, problems.problems(begun_step), per_problem)
            unfinished = [sample for sample in self.samples.values() if sample.status is Status.UNFINISHED]
        return self._dispatch(unfinished)

    def _new_samples(self, step: int, problems: Sequence[Problem], per_problem: int) -> dict[SampleId, Sample]:
        samples, responder = {}, self._environment.responder
        prompts = responder.prompts(problems) if responder else map(self._environment.prompt_ids, problems)
        for group, (problem, prompt_ids) in enumerate(zip(problems, prompts, strict=True)):
            for candidate in range(per_problem):
                key = SampleId(step, group, candidate)
                samples[key] = Sample(prompt_ids, Completion([], [], finished=False), id=key, problem=problem)
        return samples

    def _add_candidates(self, groups: set[tuple[int, int]]) -> list[Sample]:
        """Begin more candidates for each (step, group) that has no acceptable subset yet (dynamic sampling)."""
        selection, extra = self._config.selection, []
        for group in group_samples(sample for key, sample in self.samples.items() if (key.step, key.group) in groups):
            if not select_candidates(group.rewards, selection.group_size, selection.strategy, selection.bounds):
                first, count = group.samples[0], len(group.samples)
                for candidate in range(count, min(count + selection.candidates_at_a_time, selection.candidates)):
                    key = first.id._replace(candidate=candidate)
                    extra.append(Sample(first.prompt_ids, Completion([], [], False), id=key, problem=first.problem))
        self.samples |= {sample.id: sample for sample in extra}
        return extra

    def _dispatch(
        self, samples: Iterable[Sample], temperature: float | None = None, segment_tokens: int | None = None
    ) -> list[Sample]:
        """Send each engine its shard of rank 0's samples. A worker generates a segment of each before it returns."""
        everyone, layout = self.job.everyone, self._layout
        with self._waiting():
            shards = layout.split_among_engines(list(map(without_logprobs, samples)))
            shard = everyone.scatter(dict(zip(layout.engines, shards, strict=True)), layout.engines) or []
            if self.worker:  # under tensor parallelism, all of an engine's ranks make the same call
                shard = everyone.broadcast(shard, layout.engine_peers(everyone.rank))
        if self.worker:
            temperature = self._config.rollout.temperature if temperature is None else temperature
            with self.timer.phase("generation"):
                self.worker.generate(shard, temperature, segment_tokens or self._schedule.segment_tokens)
        return shard

    def _merge(
        self, shard: Sequence[Sample], samples: dict[SampleId, Sample], utilization: EngineUtilization | None = None
    ) -> list[Sample]:
        """Wait for every engine, and merge each new segment into its sample on rank 0. Return the segments."""
        with self._waiting():
            reply = list(map(last_segment, shard)), self.worker.engine_seconds if self.worker else 0.0
            replies = self.job.everyone.gather(reply, self._layout.engines)
            segments = [segment for sent, _ in replies for segment in sent]
            earlier = {segment.id: samples[segment.id].sampled_tokens for segment in segments}
            for segment in segments:
                merge_segment(samples[segment.id], segment)
        if utilization and replies:
            lengths = [[samples[part.id].sampled_tokens - earlier[part.id] for part in sent] for sent, _ in replies]
            utilization.add_wave(lengths, [seconds for _, seconds in replies])
        return segments

    def _waiting(self) -> AbstractContextManager[None]:
        return self.timer.phase("waiting" if self._layout.rollout_ranks else "generation")
