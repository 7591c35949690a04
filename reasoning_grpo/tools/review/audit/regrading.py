"""Grade a run's stored completions again, as far as this machine can."""

import math
import os
import re
from collections.abc import Iterator, Sequence

from reasoning_grpo.config import Config
from reasoning_grpo.records import Grade, Verdict
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.audit.episode_audit import JUDGED, EpisodeAudit, StoredCompletion
from reasoning_grpo.verifier.grading import TIME_LIMIT_SECONDS, Pair, Verifier, grade_plain
from reasoning_grpo.verifier.rewards import Reward

PATIENCE = 12  # times the run's limit, so that a slow machine finishes what a fast one did
AUDIT_SECONDS = PATIENCE * TIME_LIMIT_SECONDS
MAX_WORKERS = 64
QUICK_SECONDS = TIME_LIMIT_SECONDS / PATIENCE  # and the reverse: what takes no longer here timed out nowhere
OLDEST_KEPT = 2  # of the grading contracts
# Endings that every contract reads alike.
_WHOLE_NUMBER = {"boxed": re.compile(r"\\boxed\{\d+\}[^{]*\Z"), "last_number": re.compile(r"= ?\d+\.?\s*\Z")}


def audit_verifier() -> Verifier:
    """Return a verifier with a worker for each core, and the audit's time limit."""
    return Verifier(min(os.cpu_count() or 1, MAX_WORKERS), AUDIT_SECONDS)


class Regrader:
    def __init__(
        self,
        config: Config,
        contract: int,
        verifier: Verifier,
        named_reward: str | None,
        named_environment: str | None = None,
    ) -> None:
        self._settings, self._contract, self._verifier = config.verifier, contract, verifier
        self._applied_contract = max(contract, OLDEST_KEPT)
        self._episodes = EpisodeAudit(config, named_environment, PATIENCE * config.environment.turn_seconds)
        self._reward = None
        self._tried: dict[Pair, Verdict] = {}  # a second try would be quicker, from the algebra's cache
        if self._settings.reward and named_reward:  # a name from the log is never imported
            seconds, workers = PATIENCE * self._settings.reward_seconds, 2
            self._reward = Reward(
                named_reward, workers, seconds, self._settings.solved_at, self._settings.failure_reward
            )

    def close(self) -> None:
        self._episodes.close()
        if self._reward:
            self._reward.close()

    def limits(self) -> Iterator[Finding]:
        """Warn of what cannot be graded again exactly as the run graded it."""
        yield from self._episodes.limits()
        if self._settings.reward and not self._reward:
            message = (
                f"The run's rewards come from {self._settings.reward}, and are taken as given. "
                "To compute them again, read that code and name it with --reward."
            )
            yield Finding("reward", message, status="warning")
        if self._contract < OLDEST_KEPT:
            message = (
                f"The run was graded by contract {self._contract}. Its completions are graded again by contract "
                f"{OLDEST_KEPT}, so a verdict that differs only warns, unless both answers are plain whole numbers."
            )
            yield Finding("earlier-rules", message, status="warning")

    def findings(self, completions: Sequence[StoredCompletion]) -> list[Finding | None]:
        """Return a finding, or None, per completion. Only `replay` can confirm a truncation, from the token ids."""
        outcomes = self._episodes.outcomes(completions)
        ungraded = [stored for stored, outcome in zip(completions, outcomes, strict=True) if outcome is None]
        grades = iter(self._custom_grades(ungraded) if self._settings.reward else self._verifier_grades(ungraded))
        return [
            outcome if isinstance(outcome, Finding) else self._finding(stored, *(outcome or next(grades)))
            for stored, outcome in zip(completions, outcomes, strict=True)
        ]

    def _custom_grades(self, completions: Sequence[StoredCompletion]) -> list[Grade]:
        """Run the custom reward function. Its time limit is wall-clock time, so a stored timeout is accepted."""
        if not self._reward:
            return [(stored.verdict, None) for stored in completions]
        in_time = [stored for stored in completions if stored.verdict is not Verdict.TIMEOUT]
        grades = iter(self._reward.grade([(stored.problem, stored.text) for stored in in_time]))
        return [(stored.verdict, None) if stored.verdict is Verdict.TIMEOUT else next(grades) for stored in completions]

    def _verifier_grades(self, completions: Sequence[StoredCompletion]) -> list[Grade]:
        """Run the verifier. A stored timeout or fault is accepted only if the answer is slow to grade here too."""
        judged = [(stored.problem.answer, stored.text) for stored in completions if stored.verdict in JUDGED]
        regraded = iter(self._verifier.grade(judged, self._settings.extract, self._applied_contract))
        plain = [self._plain(stored) for stored in completions if stored.verdict not in JUDGED]
        untried = [pair for pair in dict.fromkeys(plain) if isinstance(pair, tuple) and pair not in self._tried]
        verdicts = self._verifier.grade_within(untried, QUICK_SECONDS, self._applied_contract)
        self._tried |= zip(untried, verdicts, strict=True)
        unjudged = (self._tried[outcome] if isinstance(outcome, tuple) else outcome for outcome in plain)
        return [(next(regraded if stored.verdict in JUDGED else unjudged), None) for stored in completions]

    def _plain(self, stored: StoredCompletion) -> Verdict | Pair:
        return grade_plain(stored.problem.answer, stored.text, self._settings.extract, self._applied_contract)

    def _finding(self, stored: StoredCompletion, verdict: Verdict, score: float | None) -> Finding | None:
        settings, is_correct = self._settings, stored.verdict is Verdict.CORRECT
        if not self._episodes.is_played:  # so it is not known which of the two rules holds
            follows = True
        elif not (settings.reward or self._episodes.gives_reward):
            follows = stored.reward == is_correct
        elif stored.verdict in JUDGED:
            follows = (stored.reward >= settings.solved_at) == is_correct
        else:
            follows = stored.reward == settings.failure_reward
        if not follows:
            return Finding("reward", "A reward does not follow from its verdict.")
        if verdict is Verdict.TIMEOUT and stored.verdict in JUDGED:
            message = "Grading a completion timed out on this machine, so its verdict is taken as given."
            return Finding("grading", message, status="warning")
        if verdict not in JUDGED and stored.verdict not in JUDGED:
            return None
        if verdict != stored.verdict or (score is not None and not math.isclose(score, stored.reward)):
            grade = f"{verdict}{'' if score is None else f', with reward {score:g}'}"
            message = f"A completion that is recorded as {stored.verdict} grades as {grade}."
            return Finding("grading", message, status="warning" if self._may_differ(stored, verdict) else "failed")
        return None

    def _may_differ(self, stored: StoredCompletion, verdict: Verdict) -> bool:
        """Test whether the run's contract, which this release no longer fully implements, may give another verdict."""
        if self._contract > OLDEST_KEPT or self._settings.reward:
            return False
        if self._contract == OLDEST_KEPT:  # it took fewer names before an equals sign
            is_newly_correct = (stored.verdict, verdict) == (Verdict.WRONG, Verdict.CORRECT)
            return is_newly_correct and isinstance(self._plain(stored), tuple)
        return not (stored.problem.answer.isdecimal() and _WHOLE_NUMBER[self._settings.extract].search(stored.text))
