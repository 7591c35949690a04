"""Play a run's stored turns to its environment again, since a forged reply could carry the answer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reasoning_grpo.config import Config
from reasoning_grpo.environments.classes import DETERMINISM, import_environment, is_custom
from reasoning_grpo.environments.playing import Play, Played
from reasoning_grpo.environments.pool import EnvironmentPool
from reasoning_grpo.records import Grade, Problem, Turn, Verdict, transcript_length
from reasoning_grpo.tools.findings import Finding

JUDGED = (Verdict.CORRECT, Verdict.WRONG)
PROCESSES = 2  # so that a reply which depends on its process shows
REPEATS = 8  # of a step's episodes, before a reply that differs is called false


class StoredCompletion(NamedTuple):
    problem: Problem
    text: str
    verdict: Verdict
    reward: float
    turns: Sequence[Turn] = ()


# What is wrong with an episode, or else its grade. None leaves the grade to the verifier or to verifier.reward.
Outcome = Finding | Grade | None


class NotDeterministic(Exception):
    """Two plays of the same turns differ on this machine, so the records can be neither confirmed nor refuted."""


class EpisodeAudit:
    """It also serves a run without an environment, whose completions must have no turns."""

    def __init__(self, config: Config, named_environment: str | None, seconds: float) -> None:
        self._config, self._logged_name = config, config.environment.name
        # A custom name from the log is never imported.
        name = named_environment if is_custom(self._logged_name) else self._logged_name
        self.is_played = bool(name or not self._logged_name)
        self.gives_reward = bool(name and import_environment(name).gives_reward)
        self._pool = EnvironmentPool(name, PROCESSES, seconds) if name else None
        self._has_repeated = False

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def limits(self) -> Iterator[Finding]:
        if not self.is_played:
            message = (
                f"The run's replies and rewards come from {self._logged_name}, and are taken as given. "
                "To compute them again, read that code and name it with --environment."
            )
            yield Finding("environment", message, status="warning")

    def outcomes(self, completions: Sequence[StoredCompletion]) -> list[Outcome]:
        outcomes: list[Outcome] = [self._form_finding(stored) or self._given_grade(stored) for stored in completions]
        if not self._pool:
            return outcomes
        well_formed = (number for number, outcome in enumerate(outcomes) if not isinstance(outcome, Finding))
        plays = [play for number in well_formed if (play := self._play(number, completions[number])).turns]
        results, agrees = self._pool.results(plays), True
        for play, played in zip(plays, results, strict=True):
            number = play.episode
            if finding := _reply_finding(play, played):
                outcomes[number], agrees = finding, False
            elif outcomes[number] is None and played.reward is not None:
                is_solved = played.reward >= self._config.verifier.solved_at
                outcomes[number] = Verdict.CORRECT if is_solved else Verdict.WRONG, played.reward
                agrees &= played.reward == completions[number].reward
        if not (agrees or self._has_repeated):
            self._has_repeated = True
            if self._pool.any_differs(plays, results, REPEATS):
                raise NotDeterministic(
                    f"The environment {self._logged_name} is not deterministic: two plays of the same turns differ "
                    f"here. So this run can be neither confirmed nor refuted. {DETERMINISM}"
                )
        return outcomes

    def _form_finding(self, stored: StoredCompletion) -> Finding | None:
        turns, limit = stored.turns, self._config.rollout.max_new_tokens
        if bool(turns) != bool(self._logged_name):
            return Finding("episode", "A completion has turns exactly if its run has an environment.")
        if not turns:
            return None
        is_truncated, length = stored.verdict is Verdict.TRUNCATED, transcript_length(turns)
        # A reply always leaves room for one more turn.
        replied = sum(bool(turn.replies) for turn in turns)
        goes_on = all(turn.replies for turn in turns[:-1]) and replied < self._config.environment.max_turns
        ends = length == limit if is_truncated else length <= limit and not turns[-1].replies
        if not (goes_on and ends and stored.text == turns[-1].text):
            return Finding("episode", "An episode's turns contradict its limits, its verdict or its graded text.")
        return None

    def _given_grade(self, stored: StoredCompletion) -> Grade | None:
        """Accept what cannot be computed again. A custom environment's failure may be one of time or of memory."""
        has_failed = stored.verdict not in JUDGED and is_custom(self._logged_name) and stored.turns[-1].errors
        if stored.verdict is Verdict.TRUNCATED or has_failed or not self.is_played:
            return stored.verdict, None
        return None

    def _play(self, number: int, stored: StoredCompletion) -> Play:
        """Leave out a last turn that was truncated, or in which the environment failed."""
        turns = list(stored.turns)
        if self._given_grade(stored) and not turns[-1].replies:
            return Play(number, stored.problem, turns[:-1])
        return Play(number, stored.problem, turns, is_last=len(turns) == self._config.environment.max_turns)


def _reply_finding(play: Play, played: Played) -> Finding | None:
    if played.failure:
        return Finding("reply", f"The environment fails on a recorded episode: {played.cause.strip()[-300:]}")
    for number, (turn, outcome) in enumerate(zip(play.turns, played.outcomes, strict=True), 1):
        if outcome != (turn.replies, turn.errors):
            message = f"To turn {number}, the environment replies {outcome[0]!r:.200}, not {turn.replies!r:.200}."
            excuse = "the class has changed since the run, or a reply depends on the host or the date"
            return Finding("reply", f"{message} The record is false, unless {excuse}.")
    return None
