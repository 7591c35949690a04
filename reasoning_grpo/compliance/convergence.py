"""MLPerf's RCP test, by mlperf-logging's own statistics: did a set of runs converge suspiciously fast?"""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from mlperf_logging.rcp_checker.rcp_checker import RCP_Checker

from reasoning_grpo.compliance.mlperf_checker import RULESET
from reasoning_grpo.compliance.references import References
from reasoning_grpo.compliance.run_sets import RUNS_IN_A_SUBMISSION

PRUNED = "pruned_rcps"  # as in MLPerf, a point slower than its neighbours suggest is not used


@dataclass(frozen=True)
class Convergence:
    passed: bool
    explanation: str
    scale: float = 1.0


class _Checker(RCP_Checker):
    def __init__(self, references: References) -> None:  # the library's own knows only the official benchmarks
        self.benchmark, self.ruleset, self.submission_runs = references.benchmark, RULESET, RUNS_IN_A_SUBMISSION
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
def judge_convergence(references: References, batch_size: float, samples: list[float]) -> Convergence:
    """A run that missed the target has infinite samples."""
    checker = _Checker(references)
    below, above = checker._find_top_min_rcp(batch_size, PRUNED), checker._find_bottom_max_rcp(batch_size, PRUNED)
    if record := checker._find_rcp(batch_size, PRUNED):
        source = f"the reference at batch {batch_size:g}"
    elif below and above:
        _, record = checker._create_interp_rcp(batch_size, below, above)
        source = f"the reference interpolated between batches {below['BS']} and {above['BS']}"
    elif above:
        record, source = above, f"the reference at the larger batch {above['BS']}"
    else:
        return Convergence(False, f"No reference has a batch of {batch_size:g} or more. Make one with `rcp`.")
    passed, scale = checker._eval_submission_record(record, list(samples), results_dir="")
    explanation = (
        f"The runs needed {fmean(sorted(samples)[1:-1]):.0f} samples; {source} needs {record['RCP Mean']:.0f}, "
        f"and under {record['Min Epochs']:.0f} is too fast."
    )
    return Convergence(bool(passed), explanation, float(scale) if passed else 1.0)
