"""Who grades an answer: the verifier, or the user's own reward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.channel import TIMEOUT
from reasoning_grpo.records import Grade, Problem
from reasoning_grpo.verifier.grading import Verifier
from reasoning_grpo.verifier.rewards import Reward

Cases = Sequence[tuple[Problem, str]]
Judge = Callable[[Cases], list[Grade]]


@contextmanager
def open_judge(config: Config) -> Iterator[Judge]:
    settings, workers = config.verifier, config.system.verifier_workers
    if settings.reward:
        with Reward(
            settings.reward, workers, settings.reward_seconds, settings.solved_at, settings.failure_reward
        ) as own:
            yield own.grade
        return
    with Verifier(workers) as verifier:

        def judge(cases: Cases) -> list[Grade]:
            verdicts = verifier.grade([(problem.answer, text) for problem, text in cases], settings.extract)
            return [(verdict, None) for verdict in verdicts]

        yield judge


def among_peers(judge: Judge, peers: int) -> Judge:
    """The ranks of one engine split its answers and share the grades.

    Were one to time out where another did not, they could ask for different candidates, and hang.
    """
    if peers == 1:
        return judge
    group, _ = dist.new_subgroups(peers, backend="gloo", timeout=TIMEOUT)

    def together(cases: Cases) -> list[Grade]:
        parts: list[Any] = [None] * peers
        dist.all_gather_object(parts, judge(cases[dist.get_rank(group) :: peers]), group=group)
        return [parts[index % peers][index // peers] for index in range(len(cases))]

    return together
