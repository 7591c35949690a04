"""The metrics that follow from a step's samples and times. docs/reference/records.md defines them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.records import Group, Turn, Verdict, mean_reward, samples_of

Metrics = dict[str, float]
Z_95 = 1.959964
LENGTH_PERCENTILES = {"length_median": 50, "length_p90": 90, "length_p99": 99, "length_max": 100}


def length_metrics(lengths: Iterable[int]) -> dict[str, int]:
    """Return each percentile as the shortest length that this share of the completions do not exceed."""
    ordered = sorted(lengths)
    return {name: ordered[math.ceil(len(ordered) * percent / 100) - 1] for name, percent in LENGTH_PERCENTILES.items()}


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    samples = samples_of(groups)
    lengths = [sample.sampled_tokens for sample in samples]
    kept = sum(bool(group.selected) for group in groups)
    return {
        **ungraded_counts(sample.verdict for sample in samples),
        "reward": mean_reward(samples),
        "candidates": len(samples),
        "completion_length": fmean(lengths),
        **length_metrics(lengths),
        # Tokens are sampled from the policy, so their mean negative log-prob estimates its entropy.
        "entropy": -sum(sum(sample.completion.logprobs) for sample in samples) / sum(lengths),
        "groups_kept": kept,
        "groups_dropped": len(groups) - kept,
        "groups_rescued": sum(group.rescued for group in groups),
        **episode_metrics([sample.turns for sample in samples]),
    }


def episode_metrics(episodes: Sequence[Sequence[Turn]]) -> Metrics:
    """Return nothing for a run without an environment."""
    if not any(episodes):
        return {}
    return {
        "turns": fmean(map(len, episodes)),
        "reply_tokens": fmean(sum(turn.reply_tokens for turn in turns) for turns in episodes),
        "environment_errors": sum(turn.errors for turns in episodes for turn in turns),
    }


def ungraded_counts(of_samples: Iterable[Verdict]) -> dict[str, int]:
    verdicts = Counter(of_samples)
    return {
        "cut_off": verdicts[Verdict.TRUNCATED],
        "verifier_timeouts": verdicts[Verdict.TIMEOUT],
        "verifier_faults": verdicts[Verdict.FAULT],
    }


def wilson_interval(correct: float, total: int, z: float = Z_95) -> tuple[float, float]:
    """Return Wilson's interval for a share, which unlike the normal approximation holds near 0 or 1."""
    middle = correct + z**2 / 2
    reach = z * math.sqrt(correct * (total - correct) / total + z**2 / 4)
    return max(0.0, (middle - reach) / (total + z**2)), min(1.0, (middle + reach) / (total + z**2))


def speed_metrics(step: Mapping[str, float], system: SystemConfig) -> dict[str, float]:
    """`step` is a line of metrics.jsonl, or the mean of several. Evaluation is left out."""
    seconds, training = step["step_seconds"] - step["evaluation_seconds"], step["training_seconds"]
    tflops = step["training_flops"] / training / system.training_ranks / 1e12
    metrics = {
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
        metrics["training_mfu_of_peak"] = tflops / system.peak_tflops
    if "prompt_tokens" in step:
        tokens = step["generated_tokens"] + step["prompt_tokens"]
        metrics["tokens_with_prompts_per_second_per_device"] = tokens / seconds / system.devices
    if "joules_per_step" in step:
        metrics["joules_per_token"] = step["joules_per_step"] / max(step["generated_tokens"], 1)
    return metrics
