"""The batch sizes of a calibration, and the number of seeds at each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.closed import range_violations
from reasoning_grpo.errors import BadInput


@dataclass(frozen=True)
class Study:
    """The number of seeds and the batch sizes of a calibration."""

    seeds: int
    other_seeds: int
    other_prompts: Sequence[int]
    target: float | None  # None keeps the benchmark's target, or has one proposed if that is provisional


def batch_sizes(config: Config, study: Study, is_open_ended: bool) -> list[tuple[Config, int]]:
    """Return each batch size's config and number of seeds, with the benchmark's own first."""
    base = config.prompts_per_step
    others = study.other_prompts or [max(base // 2, 1), base * 2]
    counts = {base: study.seeds} | {prompts: study.other_seeds for prompts in others if prompts != base}
    return [(_at_batch(config, prompts, is_open_ended), seeds) for prompts, seeds in counts.items()]


def _at_batch(config: Config, prompts: int, is_open_ended: bool) -> Config:
    """Change the batch size. The learning rate scales with its square root, like the closed division's range."""
    ratio = prompts / config.prompts_per_step
    steps = math.ceil(config.max_steps / ratio)  # for equally many samples
    changes = {
        "prompts_per_step": prompts,
        "max_steps": steps if is_open_ended else max(steps, config.max_steps),
        "optimizer.learning_rate": config.optimizer.learning_rate * math.sqrt(ratio),
    }
    scaled = changed(config, changes)
    if violations := range_violations(scaled):
        raise BadInput(f"--prompts {prompts}: {' '.join(violations.values())}", "Choose a batch within the range.")
    return scaled
