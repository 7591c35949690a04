"""`evaluate`: print a model's accuracy on a benchmark's evaluation set."""

import json
import math
import sys
from collections import Counter
from statistics import fmean
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.launch.inputs import EVALUATE, ready_inputs, resolved
from reasoning_grpo.launch.jobs import job_folder, require_new_folder, run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.metrics import wilson_interval
from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier import CONTRACT_VERSION


def evaluate(config: Config, node: Node, as_json: bool) -> int:
    summary = _summary(config, node)
    if summary is None:
        return 0
    if config.data.eval_sha256 not in (None, summary["eval_sha256"]):
        print(f"Note: these are not the evaluation problems that {config.benchmark} pins.", file=sys.stderr)
    if as_json:
        print(json.dumps(summary))
    else:
        _print_summary(summary)
    return 0


def _print_summary(summary: dict[str, Any]) -> None:
    accuracy, verdicts = summary["accuracy"], summary["verdicts"]
    interval = "95% confidence interval {:.3f} to {:.3f}".format(*summary["interval_95"])
    if "samples" in summary:
        print(f"avg@{summary['samples']} {accuracy:.3f} at temperature {summary['temperature']:g}, {interval}")
        print(*(f"pass@{k} {chance:.3f}" for k, chance in summary["pass_at_k"].items()), sep=", ")
    else:
        print(f"Accuracy {accuracy:.3f} ({verdicts[Verdict.CORRECT]} of {summary['problems']}), {interval}")
    if "reward" in summary:
        print(f"Mean reward {summary['reward']:.4g}")
    print("Verdicts:", ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict))


def _summary(config: Config, node: Node) -> dict[str, Any] | None:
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
