"""The task: how a problem becomes a prompt, and how a completion gets its reward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch.distributed as dist

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.channel import TIMEOUT
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Grade, Problem, Sample, Status, Verdict
from reasoning_grpo.rollout.episodes import Responder
from reasoning_grpo.rollout.responder import EnvironmentResponder, failure_reward
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.rewards import Reward

Cases = Sequence[tuple[Problem, str]]  # each with the text of a completion
RewardFunction = Callable[[Cases], list[Grade]]


class Environment(Protocol):
    """A run uses `VerifiedEnvironment`. `bench` has a synthetic one, whose lengths and rewards follow from seeds."""

    stop_ids: list[int]

    @property
    def responder(self) -> Responder | None:
        """What replies to the model's turns. Without one, a completion is a single turn."""

    def prompt_ids(self, problem: Problem) -> list[int]: ...

    def max_new_tokens(self, sample: Sample) -> int: ...

    def compute_rewards(self, samples: Sequence[Sample]) -> None:
        """Fill in each sample's text, verdict and reward, and mark it as GRADED."""


class VerifiedEnvironment:
    def __init__(
        self,
        config: Config,
        tokens: Tokens,
        reward_function: RewardFunction,
        responder: EnvironmentResponder | None = None,
    ) -> None:
        self._config = config
        self.tokens = tokens
        self._reward_function = reward_function
        self._failure_reward = failure_reward(config)
        self.stop_ids, self.responder = tokens.stop_ids, responder

    def prompt_ids(self, problem: Problem) -> list[int]:
        return self.tokens.prompt_ids(problem.question)

    def max_new_tokens(self, sample: Sample) -> int:
        return self._config.rollout.max_new_tokens

    def compute_rewards(self, samples: Sequence[Sample]) -> None:
        """Give 1 to a correct answer and 0 to any other, unless a custom reward function gives its own number.

        Of an episode only the last turn is graded, so that no reply can be taken for the model's answer.
        """
        for sample in samples:
            sample.text = self.tokens.decode(sample.last_turn_ids)
            if sample.turns:
                sample.turns[-1].text = sample.text
            sample.status = Status.GRADED
            if not sample.completion.finished:
                sample.verdict, sample.reward = Verdict.TRUNCATED, self._failure_reward
        finished = [sample for sample in samples if sample.completion.finished]
        grades = self._reward_function([(sample.problem, sample.text) for sample in finished])
        for sample, (verdict, custom_reward) in zip(finished, grades, strict=True):
            sample.verdict = verdict
            sample.reward = float(verdict is Verdict.CORRECT) if custom_reward is None else custom_reward


@contextmanager
def open_reward_function(config: Config, contract: int = CONTRACT_VERSION) -> Iterator[RewardFunction]:
    """Start the processes of the verifier, or of the custom function that verifier.reward names."""
    settings, workers = config.verifier, config.system.verifier_workers
    if settings.reward:
        with Reward(
            settings.reward, workers, settings.reward_seconds, settings.solved_at, settings.failure_reward
        ) as custom:
            yield custom.grade
        return
    from reasoning_grpo.verifier.grading import Verifier  # `doctor` and `bench` run without its packages

    with Verifier(workers) as verifier:

        def grade(cases: Cases) -> list[Grade]:
            verdicts = verifier.grade([(problem.answer, text) for problem, text in cases], settings.extract, contract)
            return [(verdict, None) for verdict in verdicts]

        yield grade


def peer_group(peers: int) -> Any:
    """Return a process group of this rank's tensor-parallel engine, or None if the engine has one rank."""
    return dist.new_subgroups(peers, backend="gloo", timeout=TIMEOUT)[0] if peers > 1 else None


def shared_among(group: Any, reward_function: RewardFunction) -> RewardFunction:
    """Divide the grading among the ranks of a `peer_group`, which all hold the same completions."""
    if group is None:
        return reward_function
    peers = dist.get_world_size(group)

    def grade(cases: Cases) -> list[Grade]:
        parts: list[Any] = [None] * peers
        dist.all_gather_object(parts, reward_function(cases[dist.get_rank(group) :: peers]), group=group)
        return [parts[index % peers][index // peers] for index in range(len(cases))]

    return grade
