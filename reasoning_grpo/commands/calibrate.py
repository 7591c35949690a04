"""`calibrate` and `rcp`: make reference runs, and build reference convergence points from them."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from reasoning_grpo.config import Config
from reasoning_grpo.config.definitions import BENCHMARKS_VARIABLE, shipped
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.tools.calibrate.rcps import RcpResult, write_references
from reasoning_grpo.tools.calibrate.targets import require_accuracy, variation
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.review.run_sets import find_run_sets

if TYPE_CHECKING:  # `rcp` imports no torch
    from reasoning_grpo.tools.plan.calibration import Study
    from reasoning_grpo.tools.plan.step_time import Rates


def calibrate(config: Config, config_filename: str, node: Node, study: "Study") -> int:
    from reasoning_grpo.tools.calibrate.results import shipped_base
    from reasoning_grpo.tools.calibrate.study import run_study

    if not (calibration := run_study(config, config_filename, study, node)):
        return 0
    print(f"Proposed first evaluation: {calibration.first_evaluation_advice}")
    _print_rcp_result(calibration.rcp, as_json=False)
    if not calibration.benchmark_file:
        return 1
    if not calibration.rcp.check.passed:
        print(f"Wrote {calibration.benchmark_file}, but it is not fit for the closed division.")
        return 1
    print(f"Wrote {calibration.benchmark_file}")
    place = f"the folder that {BENCHMARKS_VARIABLE} names"
    if shipped_base(config):
        print(f"It is the shipped {config.benchmark}, changed only in its target, first evaluation and hashes.")
    elif config.benchmark in shipped("benchmarks"):
        place = "configs/rcps/ and configs/benchmarks/"
    print(f"To use them in the closed division, copy both files to {place}.")
    return 0


def dry_run(config: Config, study: "Study", rates: "Rates", bench: Path | None) -> int:
    """List the runs that a calibration has yet to make, and their cost."""
    from reasoning_grpo.commands.plan import NO_PACE
    from reasoning_grpo.tools.calibrate.study import runs_to_make
    from reasoning_grpo.tools.plan.estimate import estimated_pace, make_estimate, measured_pace

    planned, rows = runs_to_make(config, study), []
    runs, is_open_ended = [run.config for run in planned], any(run.is_open_ended for run in planned)
    pace = measured_pace(config, bench) if bench else estimated_pace(make_estimate(config, rates))
    for batch_size in sorted({run.samples_per_step for run in runs}):
        alike = [run for run in runs if run.samples_per_step == batch_size]
        first = alike[0]
        settings = [first.prompts_per_step, f"{first.optimizer.learning_rate:.3g}", first.max_steps]
        rows.append([len(alike), batch_size, *settings, pace.total(alike, is_open_ended) if pace else "–"])
    header = ["Runs", "Batch", "Prompts", "Learning rate", "max_steps", "Device-hours"]
    print(table_text(rows, header, right_aligned=range(len(header))))
    if pace:
        print(f"\n{len(runs)} runs, and {pace.total(runs, is_open_ended)} device-hours in all.\n{pace.describe()}")
    else:
        print(f"\n{len(runs)} runs. {NO_PACE}")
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
