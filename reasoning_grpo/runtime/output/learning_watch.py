"""Telling the user early that a run can learn nothing."""

import sys
from collections.abc import Sequence

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Group, Verdict, mean_reward
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.metrics import verdict_counts

IDLE_STEPS = 5
SIGNATURE = (
    "A reward is `def reward(completion: str, problem: dict) -> float`. It is called once for each answer, "
    'and the gold is problem["answer"].'
)


class LearningWatch:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._reward, self._folder = config.verifier.reward, folder
        self._idle_steps = 0
        self._reward_has_worked = False

    def see(self, step: int, groups: Sequence[Group]) -> None:
        if self._reward and not self._reward_has_worked:
            self._require_working_reward(step, groups)
        self._idle_steps = 0 if any(any(group.advantages) for group in groups) else self._idle_steps + 1
        hint = f" {SIGNATURE}" if self._reward else ""
        if self._idle_steps and self._idle_steps % IDLE_STEPS == 0:
            candidates = sum(len(group.candidates) for group in groups)
            print(
                f"Warning: for {self._idle_steps} steps no group has been kept whose rewards differ, so nothing is "
                f"learned. In this step the mean reward is {mean_reward(groups):.3g}, and "
                f"{verdict_counts(groups)['cut_off']} of {candidates} answers were cut off. "
                f"Read {self._folder.rollouts(step)}, and check the "
                f"prompt, rollout.max_new_tokens, the verifier's keys and selection.bounds.{hint}",
                file=sys.stderr,
            )
        elif not any(group.chosen for group in groups):
            dropped = f"every group of step {step} was dropped, at a mean reward of {mean_reward(groups):.3g}"
            print(f"Warning: {dropped}, so it makes no update.{hint}", file=sys.stderr)

    def _require_working_reward(self, step: int, groups: Sequence[Group]) -> None:
        """An answer that was cut off is never given to it."""
        calls = [one.verdict for group in groups for one in group.candidates if one.verdict is not Verdict.TRUNCATED]
        self._reward_has_worked = Verdict.CORRECT in calls or Verdict.WRONG in calls
        if calls and not self._reward_has_worked:
            cause = f"verifier.reward: {self._reward} failed on all {len(calls)} answers of step {step}."
            raise BadInput(cause, SIGNATURE, key="verifier.reward")
