"""`evaluate`: a model's accuracy on a benchmark's evaluation set."""

import json
import math
import sys
from collections import Counter
from statistics import fmean
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.records import Verdict
from reasoning_grpo.runtime.launch.inputs import EVALUATE, ready_inputs, resolved
from reasoning_grpo.runtime.launch.jobs import job_folder, require_new_folder, run_job
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.verifier import CONTRACT_VERSION

Z_95 = 1.959964


def evaluate(config: Config, node: Node, as_json: bool) -> int:
    require_new_folder(config, node)
    if config.system.nodes == 1:  # nothing trains, so the trainers need no devices
        only_workers = {"system.ranks": config.system.generating_ranks, "system.rollout_ranks": 0}
        config = changed(config, only_workers | {"system.shard_ranks": None, "system.expert_ranks": 1})
    inputs = ready_inputs(config, for_training=False)
    with job_folder(config, node) as folder:
        run_job(EVALUATE, resolved(config), folder, inputs.model_folder, node, inputs.data)
        if not node.is_main:
            return 0
        rows = list(map(json.loads, folder.evaluation(0).read_bytes().splitlines()))

    sha256 = inputs.data.manifest()["eval"]["sha256"]
    if config.data.eval_sha256 not in (None, sha256):
        print(f"Note: these are not the evaluation problems that {config.benchmark} pins.", file=sys.stderr)
    verdicts = Counter(row["verdict"] for row in rows)
    samples = config.evaluate.samples or config.eval.samples
    summary = _sampled(rows, samples, config.rollout.temperature) if samples else _greedy(rows)
    if config.verifier.reward:
        summary["reward"] = fmean(row["reward"] for row in rows)
    if as_json:
        print(json.dumps(summary | {"verdicts": verdicts, "eval_sha256": sha256, "verifier_version": CONTRACT_VERSION}))
        return 0
    interval = "95% confidence interval {:.3f} to {:.3f}".format(*summary["interval_95"])
    if samples:
        print(f"avg@{samples} {summary['accuracy']:.3f} at temperature {summary['temperature']:g}, {interval}")
        print(*(f"pass@{k} {chance:.3f}" for k, chance in summary["pass_at_k"].items()), sep=", ")
    else:
        print(f"Accuracy {summary['accuracy']:.3f} ({verdicts[Verdict.CORRECT]} of {len(rows)}), {interval}")
    if "reward" in summary:
        print(f"Mean reward {summary['reward']:.4g}")
    print("Verdicts:", ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict))
    return 0


def _greedy(rows: list[dict[str, Any]]) -> dict[str, Any]:
    correct = sum(row["correct"] for row in rows)
    return {"accuracy": correct / len(rows), "interval_95": wilson_interval(correct, len(rows)), "problems": len(rows)}


def _sampled(rows: list[dict[str, Any]], samples: int, temperature: float) -> dict[str, Any]:
    rights = [sum(row["correct"] for row in rows[start : start + samples]) for start in range(0, len(rows), samples)]
    average, ks = fmean(rights) / samples, [*(2**n for n in range((samples - 1).bit_length())), samples]
    return {
        "accuracy": average,
        "avg_at_k": average,
        # A problem's samples are not independent, so each problem counts as one trial. That errs on the wide side.
        "interval_95": wilson_interval(average * len(rights), len(rights)),
        "problems": len(rights),
        "samples": samples,
        "temperature": temperature,
        "pass_at_k": {k: fmean(pass_at_k(samples, right, k) for right in rights) for k in ks},
    }


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson_interval(correct: float, total: int) -> tuple[float, float]:
    """Unlike the normal approximation, it holds near an accuracy of 0 or 1."""
    middle = correct + Z_95**2 / 2
    reach = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    return max(0.0, (middle - reach) / (total + Z_95**2)), min(1.0, (middle + reach) / (total + Z_95**2))
