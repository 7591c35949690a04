"""Choose the problems of each step, from the seed and the step number alone."""

from collections.abc import Sequence
from functools import lru_cache

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.records import Problem


class ProblemOrder:
    """Shuffle the problems anew for each epoch, and cut the sequence into steps of equal size."""

    def __init__(self, problems: Sequence[Problem], seed: int, per_step: int) -> None:
        self._count = len(problems)
        self._per_step = per_step
        self._epoch = lru_cache(maxsize=1)(
            lambda epoch: sorted(problems, key=lambda problem: derive_seed(seed, "order", epoch, problem.id))
        )

    def problems(self, step: int) -> list[Problem]:
        if not self._count:  # this rank was given no problems
            return []
        indices = range((step - 1) * self._per_step, step * self._per_step)
        return [self._epoch(index // self._count)[index % self._count] for index in indices]
