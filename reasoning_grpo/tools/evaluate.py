"""Measure a model's accuracy on a benchmark's evaluation set."""

import json
import math
from collections import Counter
from statistics import fmean
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.runtime.launch.inputs import EVALUATE, ready_inputs, resolved
from reasoning_grpo.runtime.launch.jobs import job_folder, require_new_folder, run_job
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.verifier import CONTRACT_VERSION

Z_95 = 1.959964


def evaluate_model(config: Config, node: Node) -> dict[str, Any] | None:
    """Run an evaluation job. Return the summary that `evaluate --json` prints, or None on a node other than 0."""
    require_new_folder(config, node)
    config = changed(config, {"system.trainer": "fsdp"})  # none is needed, so a stored config's is never imported
    if config.system.nodes == 1:  # nothing trains, so the trainers need no devices
        only_workers = {"system.ranks": config.system.generating_ranks, "system.rollout_ranks": 0}
        config = changed(config, only_workers | {"system.shard_ranks": None, "system.expert_ranks": 1})
    inputs = ready_inputs(config, for_training=False)
    with job_folder(config, node) as folder:
        run_job(EVALUATE, resolved(config), folder, inputs.model_folder, node, inputs.data)
        if not node.is_main:
            return None
        rows = list(map(json.loads, folder.evaluation(0).read_bytes().splitlines()))

    samples = config.evaluate.samples or config.eval.samples
    summary = _sampled_summary(rows, samples, config.rollout.temperature) if samples else _greedy_summary(rows)
    if config.reports_reward:
        summary["reward"] = fmean(row["reward"] for row in rows)
    return summary | {
        "verdicts": Counter(row["verdict"] for row in rows),
        "eval_sha256": inputs.data.manifest()["eval"]["sha256"],
        "verifier_version": CONTRACT_VERSION,
    }


def _greedy_summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    correct = sum(row["correct"] for row in rows)
    return {"accuracy": correct / len(rows), "interval_95": wilson_interval(correct, len(rows)), "problems": len(rows)}


def _sampled_summary(rows: list[dict[str, Any]], samples: int, temperature: float) -> dict[str, Any]:
    correct_per_problem: Counter[str] = Counter()
    for row in rows:
        correct_per_problem[row["id"]] += row["correct"]
    counts = list(correct_per_problem.values())
    average = fmean(counts) / samples
    k_values = [*(2**power for power in range((samples - 1).bit_length())), samples]
    return {
        "accuracy": average,
        "avg_at_k": average,
        # A problem's samples are not independent, so each problem counts as one trial. That errs on the wide side.
        "interval_95": wilson_interval(average * len(counts), len(counts)),
        "problems": len(counts),
        "samples": samples,
        "temperature": temperature,
        "pass_at_k": {k: fmean(pass_at_k(samples, correct, k) for correct in counts) for k in k_values},
    }


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the chance that k of a problem's samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def wilson_interval(correct: float, total: int) -> tuple[float, float]:
    """Return the 95% Wilson interval, which unlike the normal approximation holds near an accuracy of 0 or 1."""
    middle = correct + Z_95**2 / 2
    reach = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    return max(0.0, (middle - reach) / (total + Z_95**2)), min(1.0, (middle + reach) / (total + Z_95**2))
