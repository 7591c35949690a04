"""What a calibration leaves once its runs are made: their logs, the RCP file and the benchmark's file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from reasoning_grpo.commands.checks import write_references
from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.definitions import BENCHMARKS_VARIABLE, shipped
from reasoning_grpo.data.prepared import SPLITS
from reasoning_grpo.files import user_path, write_whole
from reasoning_grpo.models.pins import model_sha256
from reasoning_grpo.runtime.launch.inputs import Inputs, resolved
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import Evaluation
from reasoning_grpo.tools.calibrate.references import scheduled_curve
from reasoning_grpo.tools.calibrate.targets import Untrained, propose_first_evaluation, propose_target
from reasoning_grpo.tools.review.run_sets import find_run_sets

Curves = Sequence[Sequence[Evaluation]]
OF_ONE_RUN = {"seed", "output_dir", "resume", "submission", "system", "bench", "evaluate"}


def write_calibration(
    config: Config,
    inputs: Inputs,
    runs: Sequence[RunFolder],
    untrained: Untrained,
    target: float | None,
    root: Path,
    has_whole_curves: bool,
) -> int:
    """Every log that was ever copied stays among the references, even if fewer seeds are asked for later."""
    for run in runs:
        (batch := root / "rcp_logs" / run.path.parent.name).mkdir(parents=True, exist_ok=True)
        write_whole(batch / f"result_{run.path.name.removeprefix('run_')}.txt", run.log.read_text(encoding="utf-8"))
    sets = find_run_sets([root / "rcp_logs"])
    print()
    logs = [log for runs in sets for log in runs.logs]
    own = [scheduled_curve(log) for log in logs if log.value("global_batch_size") == config.samples_per_step]
    others = [scheduled_curve(log) for log in logs if log.value("global_batch_size") != config.samples_per_step]
    target = target or _proposed_target(untrained, own, others)
    if has_whole_curves:
        first = propose_first_evaluation(target, config.eval.every_samples, own, others)
        print(f"Proposed first evaluation: eval.first_samples={first}")
        config = changed(config, {"eval.first_samples": first})
    else:
        _advise_on_the_first_evaluation(config, target, own)
    references, benchmark = root / f"{config.benchmark}.json", root / f"{config.benchmark}.yaml"
    if status := write_references(sets, references, target, as_json=False, first_samples=config.eval.first_samples):
        return status
    write_whole(benchmark, _benchmark_text(config, inputs, untrained, target))
    is_shipped = config.benchmark in shipped("benchmarks")
    place = "configs/rcps/ and configs/benchmarks/" if is_shipped else f"the folder that {BENCHMARKS_VARIABLE} names"
    print(f"Wrote {benchmark}\nTo use them in the closed division, copy both files to {place}.")
    return 0


def _proposed_target(untrained: Untrained, own: Curves, others: Curves) -> float:
    proposal = propose_target(untrained, own, others)
    print(proposal.describe(), flush=True)
    untrained.require_clear_of(proposal.target)
    return proposal.target


def _advise_on_the_first_evaluation(config: Config, target: float, curves: Curves) -> None:
    """These runs ended at the target, so they cannot stand for runs that are first evaluated later."""
    longest = max(curves, key=len)
    staying = [
        [*curve, *(replace(one, accuracy=curve[-1].accuracy) for one in longest[len(curve) :])] for curve in curves
    ]
    first = propose_first_evaluation(target, config.eval.every_samples, staying, [])
    if first > longest[0].samples:
        advice = f"eval.first_samples={first}, if runs stay above the target. To use it, calibrate again with that"
    else:
        advice = f"eval.first_samples={config.eval.first_samples}, as it is"
    print(f"Proposed first evaluation: {advice}")


def _benchmark_text(config: Config, inputs: Inputs, untrained: Untrained, target: float) -> str:
    pins = {f"data.{split}_sha256": inputs.data.manifest()[split]["sha256"] for split in SPLITS}
    pins["model.sha256"] = model_sha256(inputs.model_folder)
    if not user_path(config.model.name).is_dir():
        pins["model.revision"] = inputs.model_folder.name  # the hub's cache names a folder after its commit
    pinned = changed(resolved(config), pins | {"eval.target": target, "eval.provisional": False})
    values = pinned.model_dump(mode="json", exclude=OF_ONE_RUN)
    heading = f"# Calibrated. The untrained model answers {untrained.right:g} of {untrained.problems} problems.\n"
    return heading + yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=110)
