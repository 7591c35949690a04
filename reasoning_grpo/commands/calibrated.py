"""What a calibration leaves once its runs are made: their logs, the RCP file and the benchmark's file."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml

from reasoning_grpo.commands.review import write_references
from reasoning_grpo.compliance.calibration import scheduled_curve
from reasoning_grpo.compliance.run_sets import RunSet, find_run_sets
from reasoning_grpo.compliance.targets import Untrained, propose_target
from reasoning_grpo.config import Config, changed
from reasoning_grpo.data.prepared import SPLITS
from reasoning_grpo.launch.inputs import Inputs, resolved
from reasoning_grpo.paths import user_path
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.whole_files import write_whole

OF_ONE_RUN = {"seed", "output_dir", "resume", "submission", "system", "bench", "evaluate"}


def write_calibration(
    config: Config, inputs: Inputs, runs: Sequence[RunFolder], untrained: Untrained, target: float | None, root: Path
) -> int:
    """Every log that was ever copied stays among the references, even if fewer seeds are asked for later."""
    for run in runs:
        (batch := root / "rcp_logs" / run.path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run.log, batch / f"result_{run.path.name.removeprefix('run_')}.txt")
    sets = find_run_sets([root / "rcp_logs"])
    print()
    target = target or _proposed_target(config, sets, untrained)
    references, benchmark = root / f"{config.benchmark}.json", root / f"{config.benchmark}.yaml"
    if status := write_references(sets, references, target, as_json=False):
        return status
    write_whole(benchmark, _benchmark_text(config, inputs, untrained, target))
    print(f"Wrote {benchmark}\nTo ship them, copy the files to configs/rcps/ and configs/benchmarks/.")
    return 0


def _proposed_target(config: Config, sets: Sequence[RunSet], untrained: Untrained) -> float:
    logs = [log for runs in sets for log in runs.logs]
    own = [scheduled_curve(log) for log in logs if log.value("global_batch_size") == config.samples_per_step]
    proposal = propose_target(untrained, own, list(map(scheduled_curve, logs)))
    print(proposal.describe(), flush=True)
    untrained.require_clear_of(proposal.target)
    return proposal.target


def _benchmark_text(config: Config, inputs: Inputs, untrained: Untrained, target: float) -> str:
    pins = {f"data.{split}_sha256": inputs.data.manifest()[split]["sha256"] for split in SPLITS}
    if not user_path(config.model.name).is_dir():
        pins["model.revision"] = inputs.model_folder.name  # the hub's cache names a folder after its commit
    pinned = changed(resolved(config), pins | {"eval.target": target, "eval.provisional": False})
    values = pinned.model_dump(mode="json", exclude=OF_ONE_RUN)
    heading = f"# Calibrated. The untrained model answers {untrained.right} of {untrained.problems} problems.\n"
    return heading + yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=110)
