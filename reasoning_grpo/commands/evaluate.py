"""`evaluate`: a model's greedy accuracy on a benchmark's evaluation set."""

import json
import math
import sys
import tempfile
from collections import Counter

from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.launch.inputs import EVALUATE, launch, ready_inputs, require_one_node, resolved
from reasoning_grpo.records import Verdict
from reasoning_grpo.runs.console import kept_console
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
        with folder.evaluation(0).open("rb") as rows:
            verdicts = Counter(json.loads(row)["verdict"] for row in rows)

    correct, total = verdicts[Verdict.CORRECT], verdicts.total()
    low, high = wilson_interval(correct, total)
    sha256 = inputs.data.manifest()["eval"]["sha256"]
    if config.data.eval_sha256 not in (None, sha256):
        print(f"Note: these are not the evaluation problems that {config.benchmark} pins.", file=sys.stderr)
    if as_json:
        summary = {"accuracy": correct / total, "interval_95": [low, high], "problems": total, "verdicts": verdicts}
        print(json.dumps(summary | {"eval_sha256": sha256, "verifier_version": CONTRACT_VERSION}))
    else:
        print(f"Accuracy {correct / total:.3f} ({correct} of {total}), 95% confidence interval {low:.3f} to {high:.3f}")
        print("Verdicts:", ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict))
    return 0


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """Unlike the normal approximation, it holds near an accuracy of 0 or 1."""
    middle = correct + Z_95**2 / 2
    reach = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    return max(0.0, (middle - reach) / (total + Z_95**2)), min(1.0, (middle + reach) / (total + Z_95**2))
