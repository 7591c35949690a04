"""Run MLPerf's RCP test with mlperf-logging's statistics: did a set of runs converge suspiciously fast?"""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mlperf_logging.rcp_checker.rcp_checker import RCP_Checker, get_submission_epochs, submission_runs

from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.review.rules.mlperf_checker import RULESET, rulesets_of, satisfied_rulesets
from reasoning_grpo.tools.review.run_sets import SCALING_FILE, olympic_mean
from reasoning_grpo.tools.review.scoring.references import References, official_references
from reasoning_grpo.tools.user_files import read_json_object

PRUNED = "pruned_rcps"  # as in MLPerf, a point slower than its neighbours suggest is not used


@dataclass(frozen=True)
class Convergence:
    passed: bool
    explanation: str
    scale: float = 1.0
    reference_mean: float | None = None
    fewest_samples: float = 0  # that pass


class _Checker(RCP_Checker):
    def __init__(self, references: References, runs: int, ruleset: str) -> None:
        """Load our references, since the library's constructor knows only the official benchmarks."""
        self.benchmark, self.ruleset, self.submission_runs = references.benchmark, ruleset, runs
        self.alpha, self.tolerance, self.verbose = 0.05, 0.0001, False
        points = sorted(references.points, key=lambda point: point.global_batch_size)
        self.rcp_data = {
            index: {
                "Benchmark": references.benchmark,
                "BS": point.global_batch_size,
                "Epochs to converge": list(point.samples_to_converge),
            }
            for index, point in enumerate(points)
        }
        self.compute_rcp_stats()

    def _reset_results_scaling(self, results_dir: str) -> None:
        """Do nothing, where the library would delete a file."""


@np.errstate(invalid="ignore")  # three reference runs leave the t-test no degree of freedom
def judge_convergence(
    references: References, batch_size: float, samples: list[float], runs: int, ruleset: str = RULESET
) -> Convergence:
    """Test the samples that each run needed, which are infinite for a run that missed the target."""
    checker = _Checker(references, runs, ruleset)
    below, above = checker._find_top_min_rcp(batch_size, PRUNED), checker._find_bottom_max_rcp(batch_size, PRUNED)
    if record := checker._find_rcp(batch_size, PRUNED):
        source = f"the reference at batch {batch_size:g}"
    elif below and above:
        _, record = checker._create_interp_rcp(batch_size, below, above)
        source = f"the reference interpolated between batches {below['BS']} and {above['BS']}"
    elif above:
        record, source = above, f"the reference at the larger batch {above['BS']}"
    else:
        return Convergence(False, f"No reference has a batch of {batch_size:g} or more. Make one with `calibrate`.")
    is_substitute = not record.get("Epochs to converge") or record["BS"] != batch_size
    if is_substitute and checker._find_rcp(batch_size, "full_rcps"):
        source += " (the RCP at this batch size is pruned)"
    passed, scale = checker._eval_submission_record(record, list(samples), results_dir="")
    mean, fewest = float(record["RCP Mean"]), float(record["RCP Mean"] / record["Max Speedup"])
    explanation = (
        f"The runs needed {_count(olympic_mean(samples))} samples; {source} needs {_count(mean)}, "
        f"and for {runs} runs under {_count(fewest)} is too fast."
    )
    return Convergence(bool(passed), explanation, float(scale) if passed else 1.0, mean, fewest)


def _count(samples: float) -> str:
    return f"{samples:.0f}" if samples >= 100 else f"{samples:.3g}"


def runs_required(benchmark: str) -> int:
    return submission_runs["training"][benchmark]


def official_convergence(logs: list[Log], references: References | None) -> Convergence | str:
    """Return the verdict that all rounds which the logs may be from agree on, or the reason why there is none."""
    benchmark, verdicts = logs[0].benchmark, {}
    for ruleset in satisfied_rulesets(logs[0]) or rulesets_of(benchmark)[:1]:
        logging.disable(logging.WARNING)  # it warns of a missed target, which the score shows anyway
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
    """Read the scaling factor that MLPerf's review left beside the logs."""
    if not (folder and (path := folder / SCALING_FILE).is_file()):
        return None
    factor = number(read_json_object(path).get("scaling_factor"))
    if not (factor and factor > 0):
        raise BadInput(f"{path} holds no positive scaling_factor. Copy it again from the published results.")
    return factor
