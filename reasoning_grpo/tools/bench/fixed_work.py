"""Synthetic work whose token counts follow from the seed and the config alone, for `bench`, `tune` and `doctor`."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from reasoning_grpo.algorithm.seeds import derive_seed, sample_seed
from reasoning_grpo.config import Config, changed
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.loop import assign_advantages
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Completion, Group, Problem, Sample, SampleId, Status, Verdict
from reasoning_grpo.rollout.episodes import ReplyIds, Responder
from reasoning_grpo.tools.bench.lengths import completion_length, prompt_length, require_possible_lengths

PROBLEMS = 1024
GROUPS = 8  # in a synthetic batch


class FixedEnvironment:
    """Implements `Environment`. Prompts are random tokens, and each sample's seed decides its length and its reward.

    Without stop ids no completion ends early, so the work is the same for any model and engine.
    """

    def __init__(self, config: Config, model_folder: Path, stop_ids: Sequence[int] = ()) -> None:
        self.stop_ids = list(stop_ids)
        self._config, self._seed = config, config.seed or 0
        self._vocabulary = range(model_shape(model_folder).config.vocab_size)
        self.responder: Responder | None = FixedResponder(config, self) if config.bench.turns > 1 else None

    def prompt_ids(self, problem: Problem) -> list[int]:
        return self.random_ids(prompt_length(self._config), "prompt", problem.id)

    def random_ids(self, count: int, *what: int | str) -> list[int]:
        return random.Random(derive_seed(self._seed, *what)).choices(self._vocabulary, k=count)

    def max_new_tokens(self, sample: Sample) -> int:
        return completion_length(self._config, sample.problem.id, sample_seed(self._seed, sample.id))

    def compute_rewards(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            noise = random.Random(derive_seed(sample_seed(self._seed, sample.id), "reward"))
            _grade(sample, is_correct=noise.random() < self._config.bench.accuracy)


class FixedResponder:
    """Implements `Responder`. A completion's tokens fall into bench.turns equal turns, with random replies between."""

    def __init__(self, config: Config, environment: FixedEnvironment) -> None:
        self._turns, self._reply_tokens = config.bench.turns, config.bench.reply_tokens
        self._environment = environment
        self._replies: dict[int, ReplyIds] = {}

    def prompts(self, problems: Sequence[Problem]) -> list[list[int]]:
        return list(map(self._environment.prompt_ids, problems))

    def turn_end(self, sample: Sample) -> int:
        sampled = self._environment.max_new_tokens(sample) - (self._turns - 1) * self._reply_tokens
        earlier = len(sample.turns)
        return sampled * (earlier + 1) // self._turns + earlier * self._reply_tokens

    def send(self, episodes: dict[int, Sample]) -> None:
        for episode, sample in episodes.items():
            reply_ids = self._environment.random_ids(self._reply_tokens, "reply", *sample.id, len(sample.turns))
            self._replies[episode] = reply_ids if len(sample.turns) < self._turns else None

    def receive(self, seconds: float, enough: float) -> dict[int, ReplyIds]:
        replies, self._replies = self._replies, {}
        return replies

    def forget(self) -> None:
        """Do nothing, since a reply follows from its seed."""


def fixed_config(config: Config, timed_steps: int) -> Config:
    """Add one untimed step, which allocates Adam's state and, under lag, generates several waves."""
    require_possible_lengths(config)
    work = {"division": "open", "max_steps": timed_steps + 1, "seed": config.seed or 0}
    return changed(config, work | {"resume": False, "output_dir": None})


def synthetic_order(config: Config) -> ProblemOrder:
    problems = [Problem(str(number), "", "") for number in range(max(PROBLEMS, config.prompts_per_step))]
    return ProblemOrder(problems, config.seed or 0, config.prompts_per_step)


def synthetic_groups(config: Config, model_folder: Path, step: int = 0) -> list[Group]:
    """Return groups that are ready to train on, with completions of unequal lengths made of the prompt's tokens.

    The second group's advantages are all 0, so it may be skipped.
    """
    environment, groups = FixedEnvironment(config, model_folder), []
    uniform = -math.log(model_shape(model_folder).config.vocab_size)
    for number in range(GROUPS):
        noise, problem = random.Random(derive_seed(step, number)), Problem(f"{step}/{number}", "", "")
        prompt_ids, samples = environment.prompt_ids(problem), []
        for candidate in range(config.selection.group_size):
            ids = noise.choices(prompt_ids, k=noise.randint(1, config.rollout.max_new_tokens))
            logprobs = [uniform + noise.uniform(-2, 0) for _ in ids]  # so that some importance weights are truncated
            completion = Completion(ids, logprobs, finished=True)
            sample = Sample(prompt_ids, completion, in_loss=True, id=SampleId(step, number, candidate), problem=problem)
            _grade(sample, is_correct=candidate % 2 == 1 and number != 1)
            samples.append(sample)
        groups.append(Group(samples, selected=list(samples)))
        assign_advantages(groups[-1], config.loss)
    return groups


def _grade(sample: Sample, is_correct: bool) -> None:
    sample.verdict = Verdict.CORRECT if is_correct else Verdict.WRONG
    sample.reward, sample.status = float(is_correct), Status.GRADED
