"""`evaluate`: print a model's accuracy on a benchmark's evaluation set."""

import json
import sys
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.records import Verdict
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.tools.evaluate import evaluate_model


def evaluate(config: Config, node: Node, as_json: bool) -> int:
    summary = evaluate_model(config, node)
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
