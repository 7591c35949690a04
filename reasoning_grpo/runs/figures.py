"""Rates that follow from a step's counts and times. docs/vendors.md defines each."""

from collections.abc import Mapping

from reasoning_grpo.config.schema import SystemConfig


def speed_figures(step: Mapping[str, float], system: SystemConfig) -> dict[str, float]:
    """`step` is a line of metrics.jsonl, or the mean of several. Evaluation is left out."""
    seconds, training = step["step_seconds"] - step["evaluation_seconds"], step["training_seconds"]
    tflops = step["training_flops"] / training / system.training_ranks / 1e12
    figures = {
        "tokens_per_second_per_device": step["generated_tokens"] / seconds / system.ranks,
        "generation_tokens_per_second_per_device": (
            step["generated_tokens"] / step["generation_seconds"] / system.generating_ranks
        ),
        "training_tokens_per_second_per_device": step["trained_tokens"] / training / system.training_ranks,
        "training_mfu": tflops / step["matmul_tflops"],
        "engine_idle": max(0.0, 1 - step["engine_seconds"] / seconds),
        "trainer_idle": max(0.0, 1 - training / seconds),
    }
    return figures | ({"training_mfu_of_peak": tflops / system.peak_tflops} if system.peak_tflops else {})
