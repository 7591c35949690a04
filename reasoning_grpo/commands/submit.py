"""`run --runs N`: runs with fresh seeds, laid out as a submission."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from reasoning_grpo.commands import review
from reasoning_grpo.commands.run import assist, run
from reasoning_grpo.compliance.run_sets import INTERRUPTED, RUNS_IN_A_SUBMISSION, interrupted_attempts
from reasoning_grpo.config import Config, changed
from reasoning_grpo.errors import RESUME_ADVICE, BadInput, RunFailed
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.inputs import Inputs, ready_inputs, require_shared_folder, resolved
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.log import read_log
from reasoning_grpo.whole_files import write_whole


def submit(config: Config, config_filename: str, node: Node, runs: int) -> int:
    if config.seed is not None:
        raise BadInput("--runs draws a fresh seed for each run. Leave out seed.")
    require_shared_folder(config)
    if node.number:
        for one, folder, here in _each_run(config, RunFolder.at(config.output_dir or "").path, node, runs):
            if not (config.resume and _has_finished(folder)):
                assist(one, here)
        return 0

    inputs = ready_inputs(config, for_training=True)  # so that bad input leaves no folder behind
    root = RunFolder.create(config.output_dir, "submission").path
    results, description = _results(config, root), root / "systems" / f"{config.submission.platform}.json"
    if config.resume:
        _require_same_submission(config, inputs, results)
    elif (results / "run_0").exists() or (results / INTERRUPTED).exists():
        raise BadInput(
            f"output_dir: {results} is never overwritten. Choose a new folder, or finish it with resume=true."
        )
    else:
        RunFolder(results).require_unused()  # the root may hold other systems and benchmarks
    missed = 0
    with RunFolder.create(str(results), "").claimed():
        for number, (one, folder, here) in enumerate(_each_run(config, root, node, runs)):
            is_kept = _has_finished(folder)
            print(f"\nRun {number + 1} of {runs}{' had finished, and is kept' if is_kept else ''}", flush=True)
            if not is_kept:
                _make_run(one, config_filename, folder, here, root)
            log = read_log(shutil.copyfile(folder.log, results / f"result_{number}.txt"))
            missed += not log.succeeded
            if not description.exists():
                from reasoning_grpo.commands.machine import describe_machine  # imports torch

                description.parent.mkdir(exist_ok=True)
                write_whole(description, json.dumps(describe_machine(config, log), indent=2) + "\n")

    print()
    review.score([results], rcp_file=None, as_json=False)
    review.report([results], results / "report.html", rcp_file=None, as_json=False)
    print(f"Submission: {root}\nFill in {description}, and then run `reasoning-grpo check` on the submission.")
    may_miss = 1 if runs >= RUNS_IN_A_SUBMISSION else 0
    return 0 if missed <= may_miss else 1


def _results(config: Config, root: Path) -> Path:
    return root / "results" / config.submission.platform / config.benchmark


def _each_run(config: Config, root: Path, node: Node, runs: int) -> Iterator[tuple[Config, RunFolder, Node]]:
    for number in range(runs):
        folder = RunFolder(_results(config, root) / f"run_{number}")
        one = changed(config, {"output_dir": str(folder.path), "resume": False})
        yield one, folder, replace(node, first_port=node.first_port + number)  # the last run's port may still be open


def _has_finished(folder: RunFolder) -> bool:
    return folder.log.exists() and bool(resuming.last_step(read_log(folder.log)))


def _require_same_submission(config: Config, inputs: Inputs, results: Path) -> None:
    for folder in map(RunFolder, [*results.glob("run_*"), *results.glob(f"{INTERRUPTED}/*")]):
        if folder.is_set_up:
            earlier = resuming.earlier_config(folder)
            resuming.require_same_recipe(resolved(changed(config, {"seed": earlier.seed})), earlier, folder)
            resuming.require_same_data(inputs.data, folder)


def _make_run(config: Config, config_filename: str, folder: RunFolder, node: Node, root: Path) -> None:
    """From the start, since a resumed run has no time. It keeps its seed, so that breaking off gains nothing."""
    attempts = interrupted_attempts(folder)
    if folder.path.exists():
        attempts.append(RunFolder(folder.path.parent / INTERRUPTED / f"{folder.path.name}_attempt_{len(attempts) + 1}"))
        attempts[-1].path.parent.mkdir(exist_ok=True)
        folder.path.rename(attempts[-1].path)
        print(f"It was interrupted, and starts again. That attempt stays in {attempts[-1].path}.", flush=True)
    seed = next((resuming.earlier_config(one).seed for one in attempts if one.is_set_up), None)
    try:
        run(changed(config, {"seed": seed}), config_filename, node, len(attempts))
    except RunFailed as error:
        cause = str(error).replace(RESUME_ADVICE, "")
        raise type(error)(
            f"{cause}\nTo finish the submission, repeat the command with resume=true output_dir={root}"
        ) from error
