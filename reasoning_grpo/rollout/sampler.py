"""One worker's part of a step: generate candidates, grade them, and choose each group."""

from collections.abc import Callable, Sequence

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.selection import select_candidates
from reasoning_grpo.config import Config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.models.weights import WeightStream
from reasoning_grpo.records import Candidate, Group, Problem, Request, Verdict
from reasoning_grpo.rollout.engine import Engine
from reasoning_grpo.runs.phases import PhaseTimer
from reasoning_grpo.seeds import derive_seed
from reasoning_grpo.verifier.extraction import Extraction
from reasoning_grpo.verifier.grading import Pair

Draws = Sequence[tuple[int, Problem]]
Grade = Callable[[Sequence[Pair], Extraction], list[Verdict]]


class Sampler:
    def __init__(self, config: Config, engine: Engine, tokens: Tokens, grade: Grade, timer: PhaseTimer) -> None:
        self.engine = engine
        self._config = config
        self._tokens = tokens
        self._grade = grade
        self._timer = timer
        self._weights_version = 0

    def load_weights(self, weights: WeightStream, version: int) -> None:
        self.engine.load_weights(weights)
        self._weights_version = version

    def sample(self, step: int, draws: Draws) -> list[Group]:
        selection = self._config.selection
        groups = undecided = self._new_groups(draws)
        at_a_time = selection.min_candidates or selection.candidates
        for first in range(0, selection.candidates, at_a_time):
            numbers = range(first, min(first + at_a_time, selection.candidates))
            self._add_candidates(undecided, step, numbers, self._config.rollout.temperature)
            with self._timer.phase("selection"):
                undecided = [group for group in undecided if not self._choose(group)]
        return groups

    def answer_greedily(self, draws: Draws) -> list[Group]:
        groups = self._new_groups(draws)
        self._add_candidates(groups, step=0, numbers=range(1), temperature=0.0)
        return groups

    def _new_groups(self, draws: Draws) -> list[Group]:
        with self._timer.phase("generation"):
            return [
                Group(draw, problem, self._tokens.prompt_ids(problem.question), self._weights_version)
                for draw, problem in draws
            ]

    def _add_candidates(self, groups: list[Group], step: int, numbers: range, temperature: float) -> None:
        if not groups:
            return
        config = self._config
        owners = [group for group in groups for _ in numbers]
        with self._timer.phase("generation"):
            requests = [
                Request(
                    group.prompt_ids,
                    derive_seed(config.seed or 0, step, group.draw, number),
                    temperature,
                    config.rollout.max_new_tokens,
                )
                for group in groups
                for number in numbers
            ]
            completions = self.engine.generate(requests)
        with self._timer.phase("verification"):
            texts = [self._tokens.decode(completion.token_ids) for completion in completions]
            rows = list(zip(owners, completions, texts, strict=True))
            finished = [(group.problem.answer, text) for group, completion, text in rows if completion.finished]
            verdicts = iter(self._grade(finished, config.verifier.extract))
            for group, completion, text in rows:
                verdict = next(verdicts) if completion.finished else Verdict.CUT_OFF
                group.candidates.append(Candidate(completion, text, verdict))

    def _choose(self, group: Group) -> bool:
        selection, loss, rewards = self._config.selection, self._config.loss, group.rewards
        chosen = select_candidates(rewards, selection.group_size, selection.strategy, selection.bounds)
        if chosen is None:
            return False
        group.chosen = chosen
        group.advantages = group_advantages([rewards[index] for index in chosen], loss.baseline, loss.normalize)
        group.rescued = select_candidates(rewards, selection.group_size, "first", selection.bounds) is None
        return True
