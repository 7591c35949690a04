"""Tell the user early that a run can learn nothing."""

import sys
from collections.abc import Sequence

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Group, Sample, Verdict, mean_reward, samples_of
from reasoning_grpo.runtime.output.folder import RunFolder

IDLE_STEPS = 5
SIGNATURE = (
    "A reward is `def reward(completion: str, problem: dict) -> float`. It is called once per completion, "
    'and the reference answer is problem["answer"].'
)


class LearningWatch:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._reward, self._folder = config.verifier.reward, folder
        self._idle_steps = 0
        self._reward_has_worked = False

    def see(self, step: int, groups: Sequence[Group]) -> None:
        samples = samples_of(groups)
        if self._reward and not self._reward_has_worked:
            self._require_working_reward(step, samples)
        self._idle_steps = 0 if any(sample.advantage for sample in samples) else self._idle_steps + 1
        hint = f" {SIGNATURE}" if self._reward else ""
        if self._idle_steps and self._idle_steps % IDLE_STEPS == 0:
            truncated = sum(sample.verdict is Verdict.TRUNCATED for sample in samples)
            print(
                f"Warning: for {self._idle_steps} steps no group has been kept whose rewards differ, so nothing is "
                f"learned. In this step the mean reward is {mean_reward(samples):.3g}, and "
                f"{truncated} of {len(samples)} completions were truncated. "
                f"Read {self._folder.rollouts(step)}, and check the "
                f"prompt, rollout.max_new_tokens, the verifier's keys and selection.bounds.{hint}",
                file=sys.stderr,
            )
        elif not any(group.selected for group in groups):
            dropped = f"every group of step {step} was filtered out, at a mean reward of {mean_reward(samples):.3g}"
            print(f"Warning: {dropped}, so it makes no update.{hint}", file=sys.stderr)

    def _require_working_reward(self, step: int, samples: Sequence[Sample]) -> None:
        """Fail if the custom reward has never worked. It is not called on truncated completions."""
        calls = [sample.verdict for sample in samples if sample.verdict is not Verdict.TRUNCATED]
        self._reward_has_worked = Verdict.CORRECT in calls or Verdict.WRONG in calls
        if calls and not self._reward_has_worked:
            cause = f"verifier.reward: {self._reward} failed on all {len(calls)} completions of step {step}."
            raise BadInput(cause, SIGNATURE, key="verifier.reward")
