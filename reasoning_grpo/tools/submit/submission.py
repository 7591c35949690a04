"""`run --runs N`: runs whose seeds follow from one draw, laid out as a submission."""

import json
import secrets
import sys
from collections import deque
from dataclasses import replace
from pathlib import Path

from reasoning_grpo.algorithm.seeds import SeedDraw
from reasoning_grpo.commands import checks, score
from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import KEYS, SubmissionConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import write_whole
from reasoning_grpo.runtime.launch.inputs import ready_inputs
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.launch.resuming import has_finished
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.tools.review.check import check_set
from reasoning_grpo.tools.review.run_sets import FEWEST_RUNS, INTERRUPTED, RunSet, interrupted_attempts
from reasoning_grpo.tools.submit.energy import submit_energy
from reasoning_grpo.tools.submit.series import PlannedRun, make_runs, require_same_work

OF_A_TRIAL = {"cache", "runs"}  # a user who is only trying --runs out breaks these knowingly


def submit(config: Config, config_filename: str, node: Node, runs: int, scored: int | None = None) -> int:
    if config.seed is not None:
        raise BadInput("--runs draws a fresh seed for each run. Leave out seed.")
    if scored and scored > runs:
        raise BadInput(f"--scored is {scored}, but there are only {runs} runs. Lower it, or raise --runs.")
    if not node.is_main:
        folders = _folders(config, RunFolder.at(config.output_dir or "").path, runs)
        deque(make_runs([PlannedRun(config, folder) for folder in folders], config_filename, node, ""), maxlen=0)
        return 0

    inputs = ready_inputs(config, for_training=True)  # so that bad input leaves no folder behind
    root = RunFolder.create(config.output_dir, "submission").path
    folders, description = _folders(config, root, runs), root / "systems" / f"{config.submission.platform}.json"
    results, logs = folders[0].path.parent, []
    if config.resume:
        for folder in folders:
            require_same_work(PlannedRun(config, folder), inputs)
            _require_same_submitter(config, folder)
    elif folders[0].path.exists() or (results / INTERRUPTED).exists():
        raise BadInput(
            f"output_dir: {results} is never overwritten. Choose a new folder, or finish it with resume=true."
        )
    else:
        RunFolder(results).require_unused()  # the root may hold other systems and benchmarks
    if config.submission.org == SubmissionConfig().org:
        print("Note: the logs will name the submitter `reference`. To be named, set submission.org.", file=sys.stderr)

    advice = f"To finish the submission, repeat the command with resume=true output_dir={root}"
    with RunFolder.create(str(results), "").claimed():
        draw = _draw(folders[0], runs, scored or runs)
        planned = [PlannedRun(config, folder, replace(draw, run=number)) for number, folder in enumerate(folders)]
        for number, folder in enumerate(make_runs(planned, config_filename, node, advice)):
            write_whole(copy := results / f"result_{number}.txt", folder.log.read_text(encoding="utf-8"))
            logs.append(read_log(copy))
            if not description.exists():
                from reasoning_grpo.tools.submit.machine import describe_machine  # imports torch

                description.parent.mkdir(exist_ok=True)
                write_whole(description, json.dumps(describe_machine(config, logs[0]), indent=2) + "\n")

    print()
    score.score([results], rcp_file=None, as_json=False)
    submit_energy(logs, results)
    checks.report([results], results / "report.html", rcp_file=None, as_json=False)
    print(f"Submission: {root}\nFill in {description}, and then run `reasoning-grpo review` on the submission.")
    made = RunSet(logs, results)
    broken = {one.rule for result in check_set(made) for one in result.findings if one.is_failure} - OF_A_TRIAL
    allowed_misses = 1 if runs >= FEWEST_RUNS else 0
    return 0 if sum(not log.succeeded for log in made.scored) <= allowed_misses and not broken else 1


def _require_same_submitter(config: Config, folder: RunFolder) -> None:
    """And the same system, since `check` would fail the runs together."""
    if has_finished(folder):
        log = read_log(folder.log)
        for name in ("submission.org", "division", "system.ranks", "system.nodes", "system.engine_devices"):
            if (earlier := log.value(KEYS[name].log_name)) != config.value(name):
                cause = f"The finished runs have {name}={earlier}, and this command has {config.value(name)}."
                raise BadInput(cause, f"Repeat it with {name}={earlier}.", key=name)


def _folders(config: Config, root: Path, runs: int) -> list[RunFolder]:
    results = root / "results" / config.submission.platform / config.benchmark
    return [RunFolder(results / f"run_{number}") for number in range(runs)]


def _draw(first: RunFolder, runs: int, scored: int) -> SeedDraw:
    """A submission that was begun keeps its draw."""
    begun = (read_log(one.log).seed_draw for one in (*interrupted_attempts(first), first) if one.log.exists())
    draw = next(filter(None, begun), SeedDraw(secrets.token_hex(16), runs, scored))
    if (draw.runs, draw.scored) != (runs, scored):
        raise BadInput(
            f"This submission's seeds were drawn for --runs {draw.runs} --scored {draw.scored}. "
            "Repeat those, or start a new one in another output_dir."
        )
    return draw
