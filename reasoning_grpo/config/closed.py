"""The closed division's ranges of the tunable keys. They follow from the benchmark's own values."""

import math

from reasoning_grpo.config.loading import shipped_benchmark
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.config.schema import Config


def closed_ranges(config: Config, shipped_config: Config) -> dict[str, tuple[float, float]]:
    """As in MLPerf's GRPO benchmark, the learning rate goes with the square root of the batch."""
    prompts, adamw = shipped_config.prompts_per_step, shipped_config.optimizer
    rate = adamw.learning_rate * math.sqrt(config.prompts_per_step / prompts)
    return {
        "max_steps": (1, 100 * shipped_config.max_steps),
        "prompts_per_step": (math.ceil(prompts / 4), 16 * prompts),
        "optimizer.learning_rate": (rate / 2, rate * 2),
        "optimizer.warmup_steps": (0, adamw.warmup_steps + 10),
    }


def range_violations(config: Config, rules_version: int = RULES_VERSION) -> dict[str, str]:
    """They fail `check`, but do not stop a run, since configs from before the ranges must still run."""
    if config.division != "closed" or not (reference := shipped_benchmark(config.benchmark, rules_version)):
        return {}
    return {
        name: f"{name} is {config.value(name):g}, outside the closed division's {low:g} to {high:g}."
        for name, (low, high) in closed_ranges(config, reference).items()
        if not low * (1 - 1e-5) <= config.value(name) <= high * (1 + 1e-5)  # the ends as the message rounds them
    }
