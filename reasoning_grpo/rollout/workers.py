"""The rollout workers of a whole job, as the loop sees them."""

from collections.abc import Sequence

from reasoning_grpo.job import Job
from reasoning_grpo.models.weights import WeightStream
from reasoning_grpo.phases import PhaseTimer
from reasoning_grpo.records import Group, Problem
from reasoning_grpo.rollout.sampler import Draws, Sampler


class Workers:
    """Every rank calls every method, and gets the same groups back."""

    def __init__(self, job: Job, sampler: Sampler, timer: PhaseTimer) -> None:
        self._job = job
        self._sampler = sampler
        self._timer = timer
        self.engine_name = sampler.engine.name

    def groups(self, step: int, problems: Sequence[Problem]) -> list[Group]:
        own = self._sampler.sample(step, self._own_draws(problems))
        with self._timer.phase("generation"):
            self.sleep()
            return self._gather(own)

    def sleep(self) -> None:
        """Leave the devices to the trainer until the next `publish`."""
        self._sampler.engine.sleep()

    def barrier(self) -> None:
        self._job.barrier()

    def publish(self, weights: WeightStream, version: int) -> None:
        with self._timer.phase("weight_sync"):
            self._sampler.load_weights(weights, version)

    def evaluate(self, problems: Sequence[Problem]) -> list[Group]:
        with self._timer.phase("evaluation"):
            return self._gather(self._sampler.answer_greedily(self._own_draws(problems)))

    def _own_draws(self, problems: Sequence[Problem]) -> Draws:
        return list(enumerate(problems))[self._job.rank :: self._job.ranks]

    def _gather(self, own: list[Group]) -> list[Group]:
        return sorted((group for part in self._job.gather(own) for group in part), key=lambda group: group.draw)
