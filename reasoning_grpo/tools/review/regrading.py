"""Grading a run's stored answers again, as far as that can be done here."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reasoning_grpo.config import Config
from reasoning_grpo.records import Grade, Problem, Verdict
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.grading import TIME_LIMIT_SECONDS, Pair, Verifier, grade_plain
from reasoning_grpo.verifier.rewards import Reward

JUDGED = (Verdict.CORRECT, Verdict.WRONG)
PATIENCE = 12  # times the run's limit, so that a slow machine finishes what a fast one did
AUDIT_SECONDS = PATIENCE * TIME_LIMIT_SECONDS
QUICK_SECONDS = TIME_LIMIT_SECONDS / PATIENCE  # and the reverse: what takes no longer here timed out nowhere
OLDEST_KEPT = 2  # of the grading contracts
# Endings that every contract reads alike.
_WHOLE_NUMBER = {"boxed": re.compile(r"\\boxed\{\d+\}[^{]*\Z"), "last_number": re.compile(r"= ?\d+\.?\s*\Z")}


class Stored(NamedTuple):
    problem: Problem
    text: str
    verdict: Verdict
    reward: float


class Regrading:
    def __init__(self, config: Config, contract: int, verifier: Verifier, named_reward: str | None) -> None:
        self._settings, self._contract, self._verifier = config.verifier, contract, verifier
        self._reward = None
        self._tried: dict[Pair, Verdict] = {}  # a second try would be quicker, from the algebra's cache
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
            yield Finding("reward", message, status="warning")
        if self._contract < OLDEST_KEPT:
            message = (
                f"The run was graded by contract {self._contract}. Its answers are graded again by contract "
                f"{OLDEST_KEPT}, so a verdict that differs only warns, unless both answers are plain whole numbers."
            )
            yield Finding("earlier-rules", message, status="warning")

    def findings(self, answers: Sequence[Stored]) -> list[Finding | None]:
        """One for each answer. Whether one was cut off takes its token ids, which `replay` reads."""
        whole = [one for one in answers if one.verdict is not Verdict.TRUNCATED]
        again = iter(self._own_grades(whole) if self._settings.reward else self._verifier_grades(whole))
        return [
            self._finding(one, *((one.verdict, None) if one.verdict is Verdict.TRUNCATED else next(again)))
            for one in answers
        ]

    def _own_grades(self, answers: Sequence[Stored]) -> list[Grade]:
        """A reward's limit is on the clock, so an honest run may have met it anywhere."""
        asked = [one for one in answers if self._reward and one.verdict is not Verdict.TIMEOUT]
        again = iter(self._reward.grade([(one.problem, one.text) for one in asked]) if self._reward else [])
        return [
            next(again) if self._reward and one.verdict is not Verdict.TIMEOUT else (one.verdict, None)
            for one in answers
        ]

    def _verifier_grades(self, answers: Sequence[Stored]) -> list[Grade]:
        """A stored timeout or fault is believed only of an answer that is slow here too."""
        judged = [(one.problem.answer, one.text) for one in answers if one.verdict in JUDGED]
        again = iter(self._verifier.grade(judged, self._settings.extract, max(self._contract, OLDEST_KEPT)))
        plain = [self._plain(one) for one in answers if one.verdict not in JUDGED]
        new = [pair for pair in dict.fromkeys(plain) if isinstance(pair, tuple) and pair not in self._tried]
        self._tried |= zip(new, self._verifier.grade_within(new, QUICK_SECONDS), strict=True)
        unjudged = (self._tried[one] if isinstance(one, tuple) else one for one in plain)
        return [(next(again if one.verdict in JUDGED else unjudged), None) for one in answers]

    def _plain(self, stored: Stored) -> Verdict | Pair:
        return grade_plain(stored.problem.answer, stored.text, self._settings.extract, max(self._contract, OLDEST_KEPT))

    def _finding(self, stored: Stored, verdict: Verdict, score: float | None) -> Finding | None:
        settings, is_right = self._settings, stored.verdict is Verdict.CORRECT
        if not settings.reward:
            follows = stored.reward == is_right
        elif stored.verdict in JUDGED:
            follows = (stored.reward >= settings.solved_at) == is_right
        else:
            follows = stored.reward == settings.failure_reward
        if not follows:
            return Finding("reward", "A reward does not follow from its verdict.")
        if verdict is Verdict.TIMEOUT and stored.verdict in JUDGED:
            message = "An answer ran out of time on this machine, so its verdict is taken as given."
            return Finding("grading", message, status="warning")
        if verdict not in JUDGED and stored.verdict not in JUDGED:
            return None
        if verdict != stored.verdict or (score is not None and not math.isclose(score, stored.reward)):
            grade = f"{verdict}{'' if score is None else f', with reward {score:g}'}"
            message = f"An answer that is recorded as {stored.verdict} grades as {grade}."
            return Finding("grading", message, status="warning" if self._may_differ(stored, verdict) else "failed")
        return None

    def _may_differ(self, stored: Stored, verdict: Verdict) -> bool:
        """Whether the run's contract, which this release no longer has whole, may have given another verdict."""
        if self._contract == CONTRACT_VERSION or self._settings.reward:
            return False
        if self._contract == OLDEST_KEPT:  # it took fewer names before an equals sign
            is_newly_right = (stored.verdict, verdict) == (Verdict.WRONG, Verdict.CORRECT)
            return is_newly_right and isinstance(self._plain(stored), tuple)
        return not (stored.problem.answer.isdecimal() and _WHOLE_NUMBER[self._settings.extract].search(stored.text))
