"""Figures that follow from a step's counts and times. docs/speed.md defines each."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.records import Group, Verdict, mean_reward

LENGTH_PERCENTILES = {"length_median": 50, "length_p90": 90, "length_p99": 99, "length_max": 100}


def length_metrics(lengths: Iterable[int]) -> dict[str, int]:
    """Each is the shortest length that this share of the answers do not exceed."""
    ordered = sorted(lengths)
    return {name: ordered[math.ceil(len(ordered) * percent / 100) - 1] for name, percent in LENGTH_PERCENTILES.items()}


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    candidates = [candidate for group in groups for candidate in group.candidates]
    lengths = [len(candidate.completion.token_ids) for candidate in candidates]
    kept = sum(bool(group.chosen) for group in groups)
    return {
        **verdict_counts(groups),
        "reward": mean_reward(groups),
        "candidates": len(candidates),
        "completion_length": fmean(lengths),
        **length_metrics(lengths),
        # Tokens are drawn from the policy, so their mean surprise estimates its entropy.
        "entropy": -sum(sum(candidate.completion.logprobs) for candidate in candidates) / sum(lengths),
        "groups_kept": kept,
        "groups_dropped": len(groups) - kept,
        "groups_rescued": sum(group.rescued for group in groups),
    }


def verdict_counts(groups: Sequence[Group]) -> dict[str, int]:
    return ungraded_counts(candidate.verdict for group in groups for candidate in group.candidates)


def ungraded_counts(of_answers: Iterable[Verdict]) -> dict[str, int]:
    verdicts = Counter(of_answers)
    return {
        "cut_off": verdicts[Verdict.TRUNCATED],
        "verifier_timeouts": verdicts[Verdict.TIMEOUT],
        "verifier_faults": verdicts[Verdict.FAULT],
    }


def speed_metrics(step: Mapping[str, float], system: SystemConfig) -> dict[str, float]:
    """`step` is a line of metrics.jsonl, or the mean of several. Evaluation is left out."""
    seconds, training = step["step_seconds"] - step["evaluation_seconds"], step["training_seconds"]
    tflops = step["training_flops"] / training / system.training_ranks / 1e12
    figures = {
        "tokens_per_second_per_device": step["generated_tokens"] / seconds / system.devices,
        "generation_tokens_per_second_per_device": (
            step["generated_tokens"] / step["generation_seconds"] / (system.engine_devices or system.generating_ranks)
        ),
        "training_tokens_per_second_per_device": step["trained_tokens"] / training / system.training_ranks,
        "training_mfu": tflops / step["matmul_tflops"],
        "engine_idle": max(0.0, 1 - step["engine_seconds"] / seconds),
        "trainer_idle": max(0.0, 1 - training / seconds),
    }
    if system.peak_tflops:
        figures["training_mfu_of_peak"] = tflops / system.peak_tflops
    if "prompt_tokens" in step:
        tokens = step["generated_tokens"] + step["prompt_tokens"]
        figures["tokens_with_prompts_per_second_per_device"] = tokens / seconds / system.devices
    if "joules_per_step" in step:
        figures["joules_per_token"] = step["joules_per_step"] / max(step["generated_tokens"], 1)
    return figures
