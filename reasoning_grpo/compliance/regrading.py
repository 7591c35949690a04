"""Grading a run's stored answers again, as far as that can be done here."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reasoning_grpo.compliance.findings import Finding
from reasoning_grpo.config import Config
from reasoning_grpo.records import Problem, Verdict
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.grading import TIME_LIMIT_SECONDS, Verifier
from reasoning_grpo.verifier.rewards import Reward

JUDGED = (Verdict.CORRECT, Verdict.WRONG)
PATIENCE = 12  # times the run's limit, so that a slow machine finishes what a fast one did
AUDIT_SECONDS = PATIENCE * TIME_LIMIT_SECONDS


class Stored(NamedTuple):
    problem: Problem
    text: str
    verdict: Verdict
    reward: float


class Regrading:
    """A cut-off, a timeout and a fault cannot be replayed, so they are taken as given."""

    def __init__(self, config: Config, contract: int, verifier: Verifier, named_reward: str | None) -> None:
        self._settings, self._contract, self._verifier = config.verifier, contract, verifier
        self._reward = None
        if self._settings.reward and named_reward:  # a name from the log is never imported
            seconds, workers = PATIENCE * self._settings.reward_seconds, 2
            self._reward = Reward(
                named_reward, workers, seconds, self._settings.solved_at, self._settings.failure_reward
            )

    def close(self) -> None:
        if self._reward:
            self._reward.close()

    def limits(self) -> Iterator[Finding]:
        if self._settings.reward and not self._reward:
            message = (
                f"The run's rewards come from {self._settings.reward}, and are taken as given. "
                "To compute them again, read that code and name it with --reward."
            )
            yield Finding("reward", message, is_failure=False)
        if self._contract != CONTRACT_VERSION:
            message = (
                f"The run was graded by contract {self._contract}. Its answers are graded again by contract "
                f"{CONTRACT_VERSION}, so a verdict that differs only warns."
            )
            yield Finding("earlier-rules", message, is_failure=False)

    def findings(self, answers: Sequence[Stored]) -> list[Finding | None]:
        """One for each answer."""
        judged = [one for one in answers if one.verdict in JUDGED]
        if self._reward:
            again = iter(self._reward.grade([(one.problem, one.text) for one in judged]))
        elif self._settings.reward:
            again = iter([(one.verdict, one.reward) for one in judged])
        else:
            verdicts = self._verifier.grade([(one.problem.answer, one.text) for one in judged], self._settings.extract)
            again = iter([(verdict, None) for verdict in verdicts])
        return [self._finding(one, *(next(again) if one.verdict in JUDGED else (one.verdict, None))) for one in answers]

    def _finding(self, stored: Stored, verdict: Verdict, score: float | None) -> Finding | None:
        settings, is_right = self._settings, stored.verdict is Verdict.CORRECT
        if verdict is Verdict.TIMEOUT and stored.verdict in JUDGED:
            message = "An answer ran out of time on this machine, so its verdict is taken as given."
            return Finding("grading", message, is_failure=False)
        if verdict != stored.verdict or (score is not None and not math.isclose(score, stored.reward)):
            message = f"An answer grades as {verdict}{'' if score is None else f', with reward {score:g}'}."
            return Finding("grading", message, is_failure=self._contract == CONTRACT_VERSION)
        if not settings.reward:
            follows = stored.reward == is_right
        elif stored.verdict in JUDGED:
            follows = (stored.reward >= settings.solved_at) == is_right
        else:
            follows = stored.reward == settings.failure_reward
        return None if follows else Finding("reward", "A reward does not follow from its verdict.")
