"""`evaluate`: a model's accuracy on a benchmark's evaluation set."""

import json
import math
import sys
import tempfile
from collections import Counter
from statistics import fmean
from typing import Any

from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.launch.console import kept_console
from reasoning_grpo.launch.inputs import EVALUATE, launch, ready_inputs, require_one_node, resolved
from reasoning_grpo.records import Verdict
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.versions import write_versions
from reasoning_grpo.verifier import CONTRACT_VERSION

Z_95 = 1.959964


def evaluate(config: Config, as_json: bool) -> int:
    require_one_node(config, "evaluate")
    if config.output_dir:
        RunFolder.at(config.output_dir).require_unused()
    # Nothing trains, so only the ranks that generate are started.
    only_workers = {
        "system.ranks": config.system.generating_ranks,
        "system.rollout_ranks": 0,
        "system.shard_ranks": None,
        "system.expert_ranks": 1,
    }
    config = changed(config, only_workers)
    inputs = ready_inputs(config, for_training=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.create(config.output_dir or scratch, config.benchmark)
        save_config(resolved(config), folder.config)
        write_versions(folder.versions)
        with kept_console(folder, all_to_stderr=True):
            launch(EVALUATE, config, folder, inputs)
        rows = list(map(json.loads, folder.evaluation(0).read_bytes().splitlines()))

    sha256 = inputs.data.manifest()["eval"]["sha256"]
    if config.data.eval_sha256 not in (None, sha256):
        print(f"Note: these are not the evaluation problems that {config.benchmark} pins.", file=sys.stderr)
    verdicts = Counter(row["verdict"] for row in rows)
    samples = config.evaluate.samples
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
