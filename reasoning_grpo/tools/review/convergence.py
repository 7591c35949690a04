"""MLPerf's RCP test, by mlperf-logging's own statistics: did a set of runs converge suspiciously fast?"""

from dataclasses import dataclass

import numpy as np
from mlperf_logging.rcp_checker.rcp_checker import RCP_Checker

from reasoning_grpo.tools.review.mlperf_checker import RULESET
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.run_sets import olympic_mean

PRUNED = "pruned_rcps"  # as in MLPerf, a point slower than its neighbours suggest is not used


@dataclass(frozen=True)
class Convergence:
    passed: bool
    explanation: str
    scale: float = 1.0
    reference_mean: float | None = None


class _Checker(RCP_Checker):
    def __init__(self, references: References, runs: int, ruleset: str) -> None:
        """The library's own knows only the official benchmarks."""
        self.benchmark, self.ruleset, self.submission_runs = references.benchmark, ruleset, runs
        self.alpha, self.tolerance, self.verbose = 0.05, 0.0001, False
        points = sorted(references.points, key=lambda point: point.global_batch_size)
        self.rcp_data = {
            number: {
                "Benchmark": references.benchmark,
                "BS": point.global_batch_size,
                "Epochs to converge": list(point.samples_to_converge),
            }
            for number, point in enumerate(points)
        }
        self.compute_rcp_stats()

    def _reset_results_scaling(self, results_dir: str) -> None:
        """The library would delete a file."""


@np.errstate(invalid="ignore")  # three reference runs leave the t-test no freedom, and the runs no margin
def judge_convergence(
    references: References, batch_size: float, samples: list[float], runs: int, ruleset: str = RULESET
) -> Convergence:
    """A run that missed the target has infinite samples."""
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
    if not record.get("Epochs to converge") or record["BS"] != batch_size:
        source += " (this batch's own is pruned)" * bool(checker._find_rcp(batch_size, "full_rcps"))
    passed, scale = checker._eval_submission_record(record, list(samples), results_dir="")
    explanation = (
        f"The runs needed {_count(olympic_mean(samples))} samples; {source} needs {_count(record['RCP Mean'])}, "
        f"and for {runs} runs under {_count(record['RCP Mean'] / record['Max Speedup'])} is too fast."
    )
    return Convergence(bool(passed), explanation, float(scale) if passed else 1.0, float(record["RCP Mean"]))


def _count(samples: float) -> str:
    return f"{samples:.0f}" if samples >= 100 else f"{samples:.3g}"
