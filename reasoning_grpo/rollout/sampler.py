"""One worker's part of a step: generate candidates, grade them, and choose each group."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.selection import select_candidates
from reasoning_grpo.config import Config
from reasoning_grpo.models.weights import Checksums, WeightStream, checksummed
from reasoning_grpo.records import Candidate, Group, Problem, Request
from reasoning_grpo.rollout.engine import Engine
from reasoning_grpo.rollout.task import Attempt, Task
from reasoning_grpo.runs.phases import PhaseTimer
from reasoning_grpo.seeds import derive_seed

Draws = Sequence[tuple[int, Problem]]


@dataclass(frozen=True)
class Team:
    """Engines that share a problem, when there are more of them than problems. Each makes some of its candidates."""

    seat: int = 0
    size: int = 1
    swap: Callable[[list[Candidate]], list[list[Candidate]]] = lambda own: [own]  # for every seat's


ALONE = Team()


class Sampler:
    def __init__(self, config: Config, engine: Engine, task: Task, timer: PhaseTimer) -> None:
        self.engine = engine
        self._config = config
        self._task = task
        self._timer = timer
        self._weights_version = 0

    def load_weights(self, weights: WeightStream, version: int) -> Checksums:
        """Returns the checksums of what the engine says that it loaded, or else of what it took."""
        own, taken = getattr(self.engine, "checksums", None), Checksums()
        self.engine.load_weights(checksummed(weights, taken) if own is None else weights)
        self._weights_version = version
        return taken if own is None else own

    def sample(self, step: int, draws: Draws, team: Team = ALONE) -> list[Group]:
        selection = self._config.selection
        groups = undecided = self._new_groups(draws)
        at_a_time = selection.min_candidates or selection.candidates
        for first in range(0, selection.candidates, at_a_time):
            numbers = range(first, min(first + at_a_time, selection.candidates))
            self._add_candidates(undecided, step, numbers, self._config.rollout.temperature, team)
            with self._timer.phase("selection"):
                undecided = [group for group in undecided if not self._choose(group)]
        return groups

    def answer(self, draws: Draws, team: Team = ALONE, samples: int | None = None) -> list[Group]:
        """Greedily, or so many times at the training's temperature."""
        groups, temperature = self._new_groups(draws), self._config.rollout.temperature if samples else 0.0
        self._add_candidates(groups, 0, range(samples or 1), temperature, team)
        return groups

    def warm_up(self) -> None:
        """Meet the longest prompt and a shrinking batch, sampled and greedy, before the clock starts."""
        config = self._config
        batch = min(config.system.engine_sequences, config.prompts_per_step * config.selection.candidates)
        for temperature, count in ((config.rollout.temperature, batch), (0.0, 2)):
            prompts = [[1] * config.data.max_prompt_tokens] + [[number % 8] for number in range(1, count)]
            lengths = [min(1 + number % 4, config.rollout.max_new_tokens) for number in range(count)]
            self.engine.generate(
                [Request(prompt, seed, temperature, lengths[seed]) for seed, prompt in enumerate(prompts)]
            )

    def _new_groups(self, draws: Draws) -> list[Group]:
        with self._timer.phase("generation"):
            return [
                Group(draw, problem, self._task.prompt_ids(problem), self._weights_version) for draw, problem in draws
            ]

    def _add_candidates(self, groups: list[Group], step: int, numbers: range, temperature: float, team: Team) -> None:
        seed = self._config.seed or 0
        wanted = [(group, derive_seed(seed, step, group.draw, number)) for group in groups for number in numbers]
        own = wanted[team.seat :: team.size]
        made = self._make_candidates(own, temperature) if own else []
        if wanted:
            with self._timer.phase("generation"):
                by_seat = team.swap(made)
            for index, (group, _) in enumerate(wanted):
                group.candidates.append(by_seat[index % team.size][index // team.size])

    def _make_candidates(self, wanted: list[tuple[Group, int]], temperature: float) -> list[Candidate]:
        with self._timer.phase("generation"):
            requests = [
                Request(group.prompt_ids, seed, temperature, self._task.max_new_tokens(group.problem, seed))
                for group, seed in wanted
            ]
            start = time.perf_counter()
            completions = self.engine.generate(requests)
        if temperature:  # an evaluation is no part of a step's figures
            self._timer.count("engine_seconds", time.perf_counter() - start)
            self._timer.count("generated_tokens", sum(len(one.token_ids) for one in completions))
        with self._timer.phase("verification"):
            pairs = zip(wanted, completions, strict=True)
            return self._task.judge([Attempt(group.problem, seed, completion) for (group, seed), completion in pairs])

    def _choose(self, group: Group) -> bool:
        selection, loss, rewards = self._config.selection, self._config.loss, group.rewards
        chosen = select_candidates(rewards, selection.group_size, selection.strategy, selection.bounds)
        if chosen is None:
            return False
        group.chosen = chosen
        group.advantages = group_advantages([rewards[index] for index in chosen], loss.baseline, loss.normalize)
        group.rescued = select_candidates(rewards, selection.group_size, "first", selection.bounds) is None
        return True
