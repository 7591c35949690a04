"""Work whose token counts follow from the seed and the keys alone, for `bench`, `tune` and `doctor`."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import Config, changed
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Candidate, Completion, Group, Problem, Verdict
from reasoning_grpo.rollout.environment import Attempt
from reasoning_grpo.tools.bench.lengths import completion_length, prompt_length, require_possible_lengths

PROBLEMS = 1024
GROUPS = 8  # in a made-up batch


class FixedEnvironment:
    """Prompts are noise. No token stops an answer, so it has exactly the length that its seed draws."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self.stop_ids: list[int] = []
        self._config = config
        self._vocabulary = range(model_shape(model_folder).config.vocab_size)

    def prompt_ids(self, problem: Problem) -> list[int]:
        config = self._config
        noise = random.Random(derive_seed(config.seed or 0, "prompt", problem.id))
        return noise.choices(self._vocabulary, k=prompt_length(config))

    def max_new_tokens(self, problem: Problem, seed: int) -> int:
        return completion_length(self._config, problem.id, seed)

    def verdict(self, seed: int) -> Verdict:
        is_right = random.Random(derive_seed(seed, "reward")).random() < self._config.bench.accuracy
        return Verdict.CORRECT if is_right else Verdict.WRONG

    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]:
        for problem, seed, completion in attempts:
            made, due = len(completion.token_ids), self.max_new_tokens(problem, seed)
            if made != due and completion.token_ids[-1] not in self.stop_ids:
                raise RunFailed(
                    f"The engine made {made} tokens where {due} were asked for, so the work is not fixed.",
                    "It must stop only at EngineSetup.stop_ids and at max_new_tokens.",
                )
        return [Candidate(one.completion, "", self.verdict(one.seed)) for one in attempts]


def fixed_config(config: Config, timed_steps: int) -> Config:
    """The first step is extra: it allocates Adam's state and, under lag, generates several rounds."""
    require_possible_lengths(config)
    work = {"division": "open", "max_steps": timed_steps + 1, "seed": config.seed or 0}
    return changed(config, work | {"resume": False, "output_dir": None})


def synthetic_order(config: Config) -> ProblemOrder:
    problems = [Problem(str(number), "", "") for number in range(max(PROBLEMS, config.prompts_per_step))]
    return ProblemOrder(problems, config.seed or 0, config.prompts_per_step)


def synthetic_groups(config: Config, model_folder: Path, step: int = 0) -> list[Group]:
    """Ragged answers drawn from the prompt's tokens. The second group has no advantage, so it may be skipped."""
    environment, size, groups = FixedEnvironment(config, model_folder), config.selection.group_size, []
    uniform = -math.log(model_shape(model_folder).config.vocab_size)
    for draw in range(GROUPS):
        noise, problem = random.Random(derive_seed(step, draw)), Problem(f"{step}/{draw}", "", "")
        group = Group(draw, problem, environment.prompt_ids(problem), weights_version=0, chosen=list(range(size)))
        for number in range(size):
            ids = noise.choices(group.prompt_ids, k=noise.randint(1, config.rollout.max_new_tokens))
            logprobs = [uniform + noise.uniform(-2, 0) for _ in ids]  # so that some importance weights reach their cap
            verdict = Verdict.CORRECT if number % 2 and draw != 1 else Verdict.WRONG
            group.candidates.append(Candidate(Completion(ids, logprobs, finished=True), "", verdict))
        group.advantages = group_advantages(group.rewards, config.loss.baseline, config.loss.normalize)
        groups.append(group)
    return groups
