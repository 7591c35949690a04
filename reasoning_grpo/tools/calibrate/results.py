"""Write the results of a calibration: the reference logs, the RCP file and the benchmark's file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.closed import fixed_differences
from reasoning_grpo.config.definitions import CALIBRATION_KEYS, PINS, build_config, read_layer, shipped
from reasoning_grpo.data.prepared import SPLITS
from reasoning_grpo.files import user_path, write_whole
from reasoning_grpo.launch.inputs import Inputs, resolved
from reasoning_grpo.models.folders import model_sha256
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Evaluation
from reasoning_grpo.tools.calibrate.rcps import RcpResult, scheduled_curve, write_references
from reasoning_grpo.tools.calibrate.targets import (
    Untrained,
    propose_first_evaluation,
    propose_target,
    variation_findings,
)
from reasoning_grpo.tools.review.run_sets import find_run_sets
from reasoning_grpo.tools.review.scoring.recalibration import definitions_so_far

Curves = Sequence[Sequence[Evaluation]]
PER_RUN_KEYS = {"seed", "output_dir", "resume", "submission", "system", "bench", "evaluate"}


@dataclass(frozen=True)
class Calibration:
    first_evaluation_advice: str
    rcp: RcpResult
    benchmark_file: Path | None  # None if the runs gave no references


def write_calibration(
    config: Config,
    inputs: Inputs,
    runs: Sequence[RunFolder],
    untrained: Untrained,
    target: float | None,
    root: Path,
    has_whole_curves: bool,
) -> Calibration:
    """Write the results under `root`. A log that was copied earlier stays a reference, even with fewer seeds now."""
    for run in runs:
        (batch := root / "rcp_logs" / run.path.parent.name).mkdir(parents=True, exist_ok=True)
        write_whole(batch / f"result_{run.path.name.removeprefix('run_')}.txt", run.log.read_text(encoding="utf-8"))
    sets = find_run_sets([root / "rcp_logs"])
    print()
    logs = [log for runs in sets for log in runs.logs]
    curves = [scheduled_curve(log) for log in logs if log.value("global_batch_size") == config.samples_per_step]
    other_curves = [scheduled_curve(log) for log in logs if log.value("global_batch_size") != config.samples_per_step]
    target = target or _proposed_target(untrained, curves, other_curves)
    if has_whole_curves:
        first = propose_first_evaluation(target, config.eval.every_samples, curves, other_curves)
        advice = f"eval.first_samples={first}"
        config = changed(config, {"eval.first_samples": first})
    else:
        advice = _first_evaluation_advice(config, target, curves)
    replaced = definitions_so_far(config.benchmark)
    rcp = write_references(sets, root / f"{config.benchmark}.json", target, config.eval.first_samples, replaced)
    if not rcp.references:
        return Calibration(advice, rcp, None)
    for point in rcp.references.points:
        if point.global_batch_size == config.samples_per_step:
            rcp.check.findings.extend(variation_findings(point.samples_to_converge, is_proposed=has_whole_curves))
    benchmark_file = root / f"{config.benchmark}.yaml"
    write_whole(benchmark_file, _benchmark_text(config, inputs, untrained, target))
    return Calibration(advice, rcp, benchmark_file)


def _proposed_target(untrained: Untrained, curves: Curves, other_curves: Curves) -> float:
    proposal = propose_target(untrained, curves, other_curves)
    print(proposal.describe(), flush=True)  # now, since it explains a refusal in the next line
    untrained.require_clear_of(proposal.target)
    return proposal.target


def _first_evaluation_advice(config: Config, target: float, curves: Curves) -> str:
    """Advise without changing the config: runs that ended at the target cannot stand for ones evaluated later."""
    longest = max(curves, key=len)
    extended = [
        [*curve, *(replace(point, accuracy=curve[-1].accuracy) for point in longest[len(curve) :])] for curve in curves
    ]
    first = propose_first_evaluation(target, config.eval.every_samples, extended, [])
    if first > longest[0].samples:
        return f"eval.first_samples={first}, if runs stay above the target. To use it, calibrate again with that"
    return f"eval.first_samples={config.eval.first_samples}, as it is"


def shipped_base(config: Config) -> Config | None:
    """Return the shipped provisional benchmark whose recipe this is. Its calibration keeps its tunable keys."""
    if not (path := shipped("benchmarks").get(config.benchmark)):
        return None
    base = build_config(read_layer(path))
    return base if base.eval.provisional and set(fixed_differences(config, base)) <= set(CALIBRATION_KEYS) else None


def _benchmark_text(config: Config, inputs: Inputs, untrained: Untrained, target: float) -> str:
    pins = {f"data.{split}_sha256": inputs.data.manifest()[split]["sha256"] for split in SPLITS}
    pins["model.sha256"] = model_sha256(inputs.model_folder)
    if inputs.model_folder.parent.name == "snapshots" and not user_path(config.model.name).is_dir():
        pins["model.revision"] = inputs.model_folder.name  # the hub's cache names a folder after its commit
    pinned = changed(resolved(config), pins | {"eval.target": target, "eval.provisional": False})
    if base := shipped_base(config):
        pins = {key: base.value(key) or pinned.value(key) for key in PINS}
        pinned = changed(base, {key: pinned.value(key) for key in CALIBRATION_KEYS} | pins)
    values = pinned.model_dump(mode="json", exclude=PER_RUN_KEYS)
    heading = f"# Calibrated. The untrained model solves {untrained.correct:g} of {untrained.problems} problems.\n"
    return heading + yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=110)
