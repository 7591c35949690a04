"""Make runs whose seeds follow from one nonce, and lay them out as a submission."""

import json
import secrets
import sys
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from reasoning_grpo.algorithm.seeds import CHOSEN, SeedPlan, stamp
from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.schema import KEYS, SubmissionConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import write_whole
from reasoning_grpo.launch.inputs import ready_inputs
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.launch.resuming import has_finished
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Log, read_log
from reasoning_grpo.output.source import source_of, source_sha256
from reasoning_grpo.tools.review.packages.implementation import checkout_files, keep_source, source_folder
from reasoning_grpo.tools.review.rules.check import check_set
from reasoning_grpo.tools.review.run_sets import INTERRUPTED, MIN_RUNS, SCALING_FILE, RunSet
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.review.verdicts import audited_scores
from reasoning_grpo.tools.submit.conclusion import copy_power_logs
from reasoning_grpo.tools.submit.eligibility import require_eligible
from reasoning_grpo.tools.submit.series import PlannedRun, make_runs, require_same_work

TRIAL_RULES = {"runs"}  # a user who is only trying out --runs breaks it knowingly
SCRIPTS = Path(__file__).with_name("rerun_files")


@dataclass(frozen=True)
class Submission:
    root: Path
    results: Path  # the folder of the result_N.txt files
    description: Path
    logs: list[Log]
    score: Score

    @property
    def runs(self) -> RunSet:
        return RunSet(self.logs, self.results)

    def succeeded(self) -> bool:
        """Test whether enough runs reached the target, and whether they keep the rules that a trial must keep too."""
        broken = {finding.rule for result in check_set(self.runs) for finding in result.failures} - TRIAL_RULES
        broken |= {finding.rule for finding in self.score.verdict.failures} & {"review"}
        allowed_misses = 1 if len(self.logs) >= MIN_RUNS else 0
        return sum(not log.ended_as_planned for log in self.runs.scored) <= allowed_misses and not broken


def make_submission(
    config: Config, config_filename: str, node: Node, runs: int, scored: int | None = None, repeated: str | None = None
) -> Submission | None:
    """Make or finish the runs of a submission. Return it on the main node, and None on the others.

    `repeated` is the nonce of an earlier submission, whose runs are to be made again.
    """
    if repeated and config.seed is not None:
        raise BadInput("--repeat takes the seeds of the earlier submission.", "Add seed=null.", key="seed")
    if config.seed is not None and config.division == "closed":
        cause = "In the closed division, --runs gives a fresh seed to each run."
        raise BadInput(cause, "Leave out seed, or add division=open to compare variants on paired seeds.", key="seed")
    nonce = repeated if config.seed is None else f"{CHOSEN}{config.seed}"
    config = changed(config, {"seed": None})  # each run's own seed follows from the nonce
    if scored and scored > runs:
        raise BadInput(f"--scored is {scored}, but there are only {runs} runs. Lower it, or raise --runs.")
    if not node.is_main:
        folders = _folders(config, RunFolder.at(config.output_dir or "").path, runs)
        planned = [PlannedRun(config, folder, clears_caches=True) for folder in folders]
        deque(make_runs(planned, config_filename, node, ""), maxlen=0)
        return None

    given = RunFolder.at(config.output_dir).path if config.output_dir else None
    if not (given and all(map(has_finished, _folders(config, given, runs)))):
        require_eligible(config, scored or runs, given)
    inputs = ready_inputs(config, for_training=True)  # so that bad input leaves no folder behind
    root = RunFolder.create(config.output_dir, "submission").path
    folders, description = _folders(config, root, runs), root / "systems" / f"{config.submission.platform}.json"
    results, logs = folders[0].path.parent, []
    if config.resume:
        for number, folder in enumerate(folders):
            _require_whole_run(folder, results / f"result_{number}.txt")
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
        plan = _seed_plan(results, SeedPlan(nonce or random_nonce(config), runs, scored or runs), bool(nonce))
        _keep_one_source(config, folders)
        planned = [
            PlannedRun(config, folder, replace(plan, run=number), clears_caches=True)
            for number, folder in enumerate(folders)
        ]
        for number, folder in enumerate(make_runs(planned, config_filename, node, advice)):
            write_whole(copy := results / f"result_{number}.txt", folder.log.read_text(encoding="utf-8"))
            logs.append(read_log(copy))
            if not description.exists():
                from reasoning_grpo.tools.submit.machine import describe_machine  # imports torch

                description.parent.mkdir(exist_ok=True)
                write_whole(description, json.dumps(describe_machine(config, logs[0]), indent=2) + "\n")
            _keep_one_source(config, folders)

    copy_power_logs(logs)
    (score,) = audited_scores([results], [RunSet(logs, results)], references=None)
    if score.scale != 1:  # MLPerf's place for the factor
        write_whole(results / SCALING_FILE, json.dumps({"scaling_factor": score.scale}) + "\n")
    return Submission(root, results, description, logs, score)


def _keep_one_source(config: Config, folders: list[RunFolder]) -> None:
    """Keep the source that the next run will execute, and refuse it if the finished runs had another."""
    finished = [read_log(folder.log) for folder in folders if has_finished(folder)]
    if len(finished) == len(folders):
        return
    source, kept = source_of(config), source_folder(folders[0].path.parent)
    if any(log.value("source_sha256") != source_sha256(source) for log in finished):
        raise BadInput(
            "The source has changed since this submission's finished runs, and all its runs must share one.",
            f"Restore it from {kept} and add resume=true, or start again in another output_dir.",
        )
    keep_source(source, kept)
    if not finished:
        _keep_rerun_files(config, kept.parent)


def _require_whole_run(folder: RunFolder, result: Path) -> None:
    if result.exists() and not has_finished(folder):
        cause = f"{result} is never overwritten, and {folder.path.name} no longer holds its run."
        raise BadInput(cause, "Put that folder back, or start again in another output_dir.")


def _require_same_submitter(config: Config, folder: RunFolder) -> None:
    """Refuse to join finished runs of another submitter or system, since `check` would fail the set."""
    if has_finished(folder):
        log = read_log(folder.log)
        for name in ("submission.org", "division", "system.ranks", "system.nodes", "system.engine_devices"):
            if (earlier := log.value(KEYS[name].log_name)) != config.value(name):
                cause = f"The finished runs have {name}={earlier}, and this command has {config.value(name)}."
                raise BadInput(cause, f"Repeat it with {name}={earlier}.", key=name)


def _folders(config: Config, root: Path, runs: int) -> list[RunFolder]:
    results = root / "results" / config.submission.platform / config.benchmark
    return [RunFolder(results / f"run_{number}") for number in range(runs)]


def random_nonce(config: Config) -> str:
    return secrets.token_hex(16) + stamp(config.submission.org, config.submission.platform)


def _seed_plan(results: Path, new: SeedPlan, is_chosen: bool) -> SeedPlan:
    """Return the plan of a submission that was already begun, or else the new one."""
    patterns = ("result_*.txt", "run_*/result.txt", f"{INTERRUPTED}/*/result.txt")
    begun = (read_log(path).seed_plan for pattern in patterns for path in sorted(results.glob(pattern)))
    plan = next(filter(None, begun), new)
    if is_chosen and plan.nonce != new.nonce:
        cause = f"This submission's seeds do not follow from {new.nonce}."
        raise BadInput(cause, "Leave out seed, or start a new one in another output_dir.", key="seed")
    if (plan.runs, plan.scored) != (new.runs, new.scored):
        raise BadInput(
            f"This submission's seeds were planned for --runs {plan.runs} --scored {plan.scored}. "
            "Repeat those, or start a new one in another output_dir."
        )
    return plan


def _keep_rerun_files(config: Config, implementation: Path) -> None:
    """Add what a reviewer needs to make the runs again.

    The scripts read a submission's settings from its first run, so no text of the submitter's becomes shell code.
    """
    keep_source(checkout_files(config.model.name), implementation / "checkout")
    for path in SCRIPTS.iterdir():
        if not (copy := implementation / path.name).exists():  # the submitter may have added to it
            copy.write_bytes(path.read_bytes())
            if path.suffix == ".sh":
                copy.chmod(0o755)
