"""`run --runs N`: runs with fresh seeds, laid out as a submission."""

import json
import shutil
from dataclasses import replace

from reasoning_grpo.commands import review
from reasoning_grpo.commands.launching import ready_inputs
from reasoning_grpo.commands.run import assist, require_shared_folder, run
from reasoning_grpo.compliance.log import read_log
from reasoning_grpo.compliance.run_sets import RUNS_IN_A_SUBMISSION
from reasoning_grpo.config import Config, changed
from reasoning_grpo.distributed.nodes import Node
from reasoning_grpo.errors import BadInput
from reasoning_grpo.run_folder import RunFolder


def submit(config: Config, config_filename: str, node: Node, runs: int) -> int:
    if config.seed is not None or config.resume:
        raise BadInput("--runs draws a fresh seed for each run, and resumes none. Leave out seed and resume.")
    require_shared_folder(config)
    if not node.number:
        ready_inputs(config, for_training=True)  # so that bad input leaves no folder behind
    root = RunFolder.create(config.output_dir, "submission").path
    results = root / "results" / config.submission.platform / config.benchmark
    if not node.number:
        RunFolder(results).require_unused()  # the root may hold other systems and benchmarks

    missed = 0
    for number in range(runs):
        folder = RunFolder(results / f"run_{number}")
        one = changed(config, {"output_dir": str(folder.path)})
        here = replace(node, first_port=node.first_port + number)  # the last run's port may still be open
        if node.number:
            assist(one, here)
            continue
        print(f"\nRun {number + 1} of {runs}", flush=True)
        missed += run(one, config_filename, here)
        shutil.copyfile(folder.log, results / f"result_{number}.txt")
        description = root / "systems" / f"{config.submission.platform}.json"
        if not description.exists():
            from reasoning_grpo.machine import describe_machine

            description.parent.mkdir(exist_ok=True)
            description.write_text(json.dumps(describe_machine(config, read_log(folder.log)), indent=2) + "\n")
    if node.number:
        return 0

    print()
    review.score([results], rcp_file=None, as_json=False)
    review.report([results], results / "report.html", rcp_file=None, as_json=False)
    print(f"Submission: {root}\nFill in {description}, and then run `reasoning-grpo check` on the submission.")
    return 0 if missed <= (runs >= RUNS_IN_A_SUBMISSION) else 1
