"""`run --runs N`: runs with fresh seeds, laid out as a submission."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from reasoning_grpo.commands import review
from reasoning_grpo.commands.run import assist, run
from reasoning_grpo.compliance.run_sets import RUNS_IN_A_SUBMISSION
from reasoning_grpo.config import Config, changed
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.inputs import ready_inputs, require_shared_folder
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.log import read_log


def submit(config: Config, config_filename: str, node: Node, runs: int) -> int:
    if config.seed is not None or config.resume:
        raise BadInput("--runs draws a fresh seed for each run, and resumes none. Leave out seed and resume.")
    require_shared_folder(config)
    if node.number:
        for one, here in _each_run(config, RunFolder.at(config.output_dir or "").path, node, runs):
            assist(one, here)
        return 0

    ready_inputs(config, for_training=True)  # so that bad input leaves no folder behind
    root = RunFolder.create(config.output_dir, "submission").path
    results, description = _results(config, root), root / "systems" / f"{config.submission.platform}.json"
    RunFolder(results).require_unused()  # the root may hold other systems and benchmarks
    missed = 0
    for number, (one, here) in enumerate(_each_run(config, root, node, runs)):
        print(f"\nRun {number + 1} of {runs}", flush=True)
        missed += run(one, config_filename, here)
        log = shutil.copyfile(RunFolder.at(one.output_dir or "").log, results / f"result_{number}.txt")
        if not description.exists():
            from reasoning_grpo.commands.machine import describe_machine  # imports torch

            description.parent.mkdir(exist_ok=True)
            description.write_text(json.dumps(describe_machine(config, read_log(log)), indent=2) + "\n")

    print()
    review.score([results], rcp_file=None, as_json=False)
    review.report([results], results / "report.html", rcp_file=None, as_json=False)
    print(f"Submission: {root}\nFill in {description}, and then run `reasoning-grpo check` on the submission.")
    may_miss = 1 if runs >= RUNS_IN_A_SUBMISSION else 0
    return 0 if missed <= may_miss else 1


def _results(config: Config, root: Path) -> Path:
    return root / "results" / config.submission.platform / config.benchmark


def _each_run(config: Config, root: Path, node: Node, runs: int) -> Iterator[tuple[Config, Node]]:
    for number in range(runs):
        one = changed(config, {"output_dir": str(_results(config, root) / f"run_{number}")})
        yield one, replace(node, first_port=node.first_port + number)  # the last run's port may still be open
