"""`calibrate` and `rcp`: make reference runs, and build reference convergence points from them."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from reasoning_grpo.config import Config
from reasoning_grpo.config.definitions import BENCHMARKS_VARIABLE, shipped
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.tools.calibrate.references import RcpResult, write_references
from reasoning_grpo.tools.calibrate.targets import require_accuracy, variation
from reasoning_grpo.tools.review.run_sets import find_run_sets


def calibrate(
    config: Config,
    config_filename: str,
    node: Node,
    seeds: int,
    other_seeds: int,
    other_prompts: Sequence[int],
    target: float | None,
) -> int:
    from reasoning_grpo.tools.calibrate.study import Study, run_study

    if not (calibration := run_study(config, config_filename, Study(seeds, other_seeds, other_prompts, target), node)):
        return 0
    print(f"Proposed first evaluation: {calibration.first_evaluation_advice}")
    _print_rcp_result(calibration.rcp, as_json=False)
    if not calibration.benchmark_file:
        return 1
    if not calibration.rcp.check.passed:
        print(f"Wrote {calibration.benchmark_file}, but it is not fit for the closed division.")
        return 1
    is_shipped = config.benchmark in shipped("benchmarks")
    place = "configs/rcps/ and configs/benchmarks/" if is_shipped else f"the folder that {BENCHMARKS_VARIABLE} names"
    print(f"Wrote {calibration.benchmark_file}\nTo use them in the closed division, copy both files to {place}.")
    return 0


def rcp(paths: Sequence[Path], output: Path, target: float | None, as_json: bool) -> int:
    if output.exists() or output.suffix != ".json":
        raise BadInput(f"--output: {output} already exists, or does not end in .json. Choose a new file.")
    require_accuracy(target)
    result = write_references(find_run_sets(paths), output, target)
    _print_rcp_result(result, as_json)
    return 0 if result.references else 1


def _print_rcp_result(result: RcpResult, as_json: bool) -> None:
    points = []
    for point in result.references.points if result.references else []:
        samples = point.samples_to_converge
        spread = {"mean": fmean(samples), "variation": variation(samples)}
        points.append({"global_batch_size": point.global_batch_size, "samples": samples} | spread)
    if as_json:
        print(json.dumps(result.check.as_json() | {"curves": str(result.curves), "points": points}))
        return
    line = "Batch {global_batch_size}: {samples} samples; mean {mean:.0f}, coefficient of variation {variation:.1%}"
    for fields in points:
        print(line.format(**fields))
    print(result.check.describe("Runs"))
    print(f"Curves: {result.curves}")
    print(f"Wrote {result.check.path}" if result.references else "No RCP file was written.")
