"""What scoring MLPerf's own logs takes from mlperf-logging's tables."""

import json
import logging
from pathlib import Path

from mlperf_logging.rcp_checker.rcp_checker import get_submission_epochs, submission_runs

from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.review.convergence import Convergence, judge_convergence
from reasoning_grpo.tools.review.mlperf_checker import kept_rulesets, rulesets_of
from reasoning_grpo.tools.review.references import References, official_references


def runs_required(benchmark: str) -> int:
    return submission_runs["training"][benchmark]


def official_convergence(logs: list[Log], references: References | None) -> Convergence | str:
    """The verdict of every round that the logs may be from, or else why there is none."""
    benchmark, verdicts = logs[0].benchmark, {}
    for ruleset in kept_rulesets(logs[0]) or rulesets_of(benchmark)[:1]:
        logging.disable(logging.WARNING)  # of a run that missed the target, which the score shows
        try:
            batch_size, samples, _ = get_submission_epochs([log.path for log in logs], ruleset, False)
            points = references or official_references(benchmark, ruleset)
            verdicts[ruleset] = judge_convergence(points, batch_size, list(samples), runs_required(benchmark), ruleset)
        except Exception:  # its reader trusts the logs
            return "mlperf-logging cannot read these runs' samples"
        finally:
            logging.disable(logging.NOTSET)
    if len({(verdict.passed, verdict.scale) for verdict in verdicts.values()}) > 1:
        return f"the logs do not say their round, and the references of {', '.join(verdicts)} disagree on them"
    return next(iter(verdicts.values()))


def published_scale(folder: Path | None) -> float | None:
    """The factor that MLPerf's review left beside the logs."""
    if not (folder and (path := folder / "scaling.json").is_file()):
        return None
    try:
        factor = number(json.loads(path.read_bytes())["scaling_factor"])
    except (ValueError, TypeError, KeyError, RecursionError):
        factor = None
    if not (factor and factor > 0):
        raise BadInput(f"{path} holds no positive scaling_factor. Copy it again from the published results.")
    return factor
