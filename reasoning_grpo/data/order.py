"""Which problems a step draws. It depends on the seed and the step alone."""

from collections.abc import Sequence
from functools import lru_cache

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.records import Problem


class ProblemOrder:
    """Passes over the problems, each in its own shuffled order, cut into steps of equal size."""

    def __init__(self, problems: Sequence[Problem], seed: int, per_step: int) -> None:
        self._count = len(problems)
        self._per_step = per_step
        self._epoch = lru_cache(maxsize=1)(
            lambda epoch: sorted(problems, key=lambda problem: derive_seed(seed, "order", epoch, problem.id))
        )

    def problems(self, step: int) -> list[Problem]:
        if not self._count:  # a rank that was given none
            return []
        draws = range((step - 1) * self._per_step, step * self._per_step)
        return [self._epoch(draw // self._count)[draw % self._count] for draw in draws]
