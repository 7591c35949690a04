"""Tell the user early that a run can learn nothing, or truncates too much to reach its target."""

import sys
from collections.abc import Sequence

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.metrics import Metrics, wilson_interval
from reasoning_grpo.records import Group, Sample, Verdict, mean_reward, samples_of

IDLE_STEPS = 5
FIRST_STEPS = 3  # over which truncation is judged
STANDARD_ERRORS = 3
MASKS = {
    "importance_mask_fraction": "every token lay outside loss.importance_bounds. Widen them, so that they include 1.",
    "truncation_mask_fraction": "loss.mask_truncated removed every completion. Raise rollout.max_new_tokens.",
}
SIGNATURE = (
    "A reward is `def reward(completion: str, problem: dict) -> float`. It is called once per completion, "
    'and the reference answer is problem["answer"].'
)


def truncates_too_much(finished: int, count: int, config: Config) -> bool:
    """Test whether the share of finished completions is too low for the target, by Wilson's upper bound."""
    needed = min(config.eval.target or 0.5, 0.9)  # a calibration's runs have a target of 1, and a fixed budget has none
    if config.rollout.stop_at_newline:  # a model learns within a few steps to end its line, as `tiny`'s does
        needed /= 3
    return wilson_interval(finished, count, STANDARD_ERRORS)[1] < needed


class LearningWatch:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._reward, self._folder = config.verifier.reward, folder
        self._config = config
        self._finished: list[bool] = []  # for each completion of the first steps
        self._steps_to_judge = FIRST_STEPS
        self._idle_steps = self._masked_steps = 0
        self._reward_has_worked = False

    def see(self, step: int, groups: Sequence[Group]) -> None:
        samples = samples_of(groups)
        if (self._reward or self._config.environment.name) and not self._reward_has_worked:
            self._require_working_reward(step, samples)
        if self._steps_to_judge:
            self._warn_of_truncation(samples)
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
            dropped = f"every group of step {step} was filtered out by selection.bounds"
            reward = f"Its mean reward is {mean_reward(samples):.3g}."
            print(f"Warning: {dropped}, so it makes no update. {reward}{hint}", file=sys.stderr)

    def see_update(self, step: int, metrics: Metrics) -> None:
        """Warn at once if a mask leaves nothing to learn from, and again now and then."""
        for metric, cause in MASKS.items():
            if metrics.get(metric) == 1:
                if self._masked_steps % IDLE_STEPS == 0:
                    print(f"Warning: step {step} learned nothing from its rewards, because {cause}", file=sys.stderr)
                self._masked_steps += 1

    def _warn_of_truncation(self, samples: Sequence[Sample]) -> None:
        """A truncated completion is wrong, so the share that finish is a ceiling on the accuracy."""
        self._finished += [sample.verdict is not Verdict.TRUNCATED for sample in samples]
        self._steps_to_judge -= 1
        finished, count, config = sum(self._finished), len(self._finished), self._config
        if truncates_too_much(finished, count, config):
            self._steps_to_judge = 0
            goal = f"the target of {config.eval.target:g}" if config.eval.target else "more"
            print(
                f"Warning: {count - finished} of the first {count} completions were truncated at "
                f"rollout.max_new_tokens={config.rollout.max_new_tokens}, and count as wrong. That limits the accuracy "
                f"to {finished / count:.2f}, so {goal} is out of reach unless the model "
                "learns to write less. Raise rollout.max_new_tokens, or ask for shorter completions in the prompt.",
                file=sys.stderr,
            )

    def _require_working_reward(self, step: int, samples: Sequence[Sample]) -> None:
        """Fail if the custom reward or the environment has never worked. A truncated completion tells nothing."""
        calls = [sample.verdict for sample in samples if sample.verdict is not Verdict.TRUNCATED]
        self._reward_has_worked = Verdict.CORRECT in calls or Verdict.WRONG in calls
        if calls and not self._reward_has_worked:
            if any(sample.turns[-1].errors for sample in samples if sample.turns) or not self._reward:
                cause = f"environment.name: {self._config.environment.name} failed in all episodes of step {step}."
                raise BadInput(cause, "The warning above gives the cause.", key="environment.name")
            cause = f"verifier.reward: {self._reward} failed on all {len(calls)} completions of step {step}."
            raise BadInput(cause, SIGNATURE, key="verifier.reward")
