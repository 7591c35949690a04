"""`replay`: audit a run, train it again on its records, and say whether it happened."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.models.pins import model_sha256, require_named_model
from reasoning_grpo.runtime.launch.console import kept_console
from reasoning_grpo.runtime.launch.inputs import ready_model
from reasoning_grpo.runtime.launch.jobs import job_folder, run_job
from reasoning_grpo.runtime.launch.nodes import this_node
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, printable
from reasoning_grpo.tools.review.audit import audit_run, logged_attempts
from reasoning_grpo.tools.review.regrading import AUDIT_SECONDS
from reasoning_grpo.tools.review.replay.claims import (
    Claims,
    Outcome,
    lowest_precision,
    step_claims,
    trainer_precision,
)
from reasoning_grpo.tools.review.run_rules import logged_config, run_findings
from reasoning_grpo.tools.review.run_sets import find_run_sets, records_of
from reasoning_grpo.verifier.grading import Verifier

RETRAIN = "reasoning_grpo.tools.review.replay.retraining:retrain"
# The rules of `check` that say which model, problems and engine a log stands for, and that its steps are all there.
PREMISES = ("closed-division", "definition", "data", "model", "config", "platform", "samples", "sequence")


@dataclass(frozen=True)
class Replayed:
    result: CheckResult
    outcome: Outcome
    run_steps: int


def replay(path: Path, overrides: Sequence[str], steps: int | None, quick: bool, as_json: bool) -> int:
    if not (replayed := replay_log(_only_log(path), overrides, steps, quick, to_stderr=as_json)):
        return 0
    _print(replayed.result, replayed.outcome, replayed.run_steps, as_json)
    return 0 if replayed.result.passed else 1


def replay_log(log: Log, overrides: Sequence[str], steps: int | None, quick: bool, to_stderr: bool) -> Replayed | None:
    """Only the first node learns the outcome."""
    config, run, claimed = _replay_config(log, overrides), records_of(log), step_claims(log)
    if run.rollouts(1).exists() and not run.rollout_tokens(1).exists():
        raise BadInput(
            f"{printable(run.path)} has no token ids for its first step. It was made before runs recorded them, or "
            "rollout_tokens/ was left out of this copy. So it cannot be replayed, though `audit` still checks it."
        )
    with Verifier(seconds=AUDIT_SECONDS) as verifier:
        findings = audit_run(log, verifier, last_step=steps).findings
    findings += [one for one in run_findings(log) if one.rule in PREMISES and one.is_failure]
    # Records that disagree are false already, but an earlier step may be false too.
    sound = min(((one.step or 1) - 1 for one in findings if one.is_failure), default=len(claimed))
    claims = Claims(run=run.path.absolute(), steps=claimed[:sound][:steps], precision=lowest_precision(log))
    if skipped := [claim for claim in claims.steps if claim.is_evaluated][:-1] if quick else []:
        message = f"With --quick, the {len(skipped)} evaluations before the last were audited but not replayed."
        findings.append(Finding("quick", message, status="warning"))
    for claim in skipped:
        claim.is_evaluated = False
    outcome = _retrain(config, log, claims, to_stderr) if claims.steps else Outcome(precision=claims.precision)
    if outcome is None:
        return None
    if not claimed:
        findings.append(Finding("records", "The log holds no step."))
    result = CheckResult(log.path, [*outcome.findings, *findings, *_caveats(config, log, outcome)])
    return Replayed(result, outcome, len(claimed))


def _only_log(path: Path) -> Log:
    logs = [log for runs in find_run_sets([path]) for log in runs.logs]
    if len(logs) > 1:
        raise BadInput(f"{path} holds {len(logs)} runs. Give one at a time, such as {printable(logs[0].path)}.")
    if not logs[0].is_ours:
        raise BadInput(f"{path} is not a run of this benchmark. Give a run's folder.")
    return logs[0]


def _replay_config(log: Log, overrides: Sequence[str]) -> Config:
    """The logged recipe on this system. No system key of the run is used, since one can name code to run."""
    config, changes = logged_config(log), read_changes(overrides)
    model_moved = Path(config.model.name).is_absolute() and not Path(config.model.name).is_dir()
    for key in changes:
        is_of_this_host = key.startswith(("system.", "submission.", "output_dir", "format_"))
        if not (is_of_this_host or (model_moved and key == "model.name")):
            raise BadInput(f"{key} comes from the run's log. `replay` takes only system keys.")
    if model_moved and "model.name" not in changes:
        raise BadInput(f"The run's model was in {printable(config.model.name)}. Give its folder here with model.name=.")
    defaults = {f"system.{name}": value for name, value in SystemConfig(precision=trainer_precision(log))}
    all_train = {"system.rollout_ranks": 0, "system.engine": "transformers", "system.engine_tensor_parallel": None}
    begun = {"optimizer.dither": _first_attempt(log).value("optimizer.dither") is True}
    return changed(config, defaults | begun | {"resume": False, "output_dir": None} | changes | all_train)


def _first_attempt(log: Log) -> Log:
    """That which read the starting model."""
    return logged_attempts(log)[-1][0]


def _retrain(config: Config, log: Log, claims: Claims, to_stderr: bool) -> Outcome | None:
    node, config = this_node(config), changed(config, {"division": "open"})
    model_folder = ready_model(config, for_training=True)
    if not user_path(config.model.name).is_absolute():  # a run logs a folder of its own by its whole path
        require_named_model(config.model, model_folder)
    with job_folder(config, node) as folder, kept_console(config, folder, node.number, all_to_stderr=to_stderr):
        outcome = run_job(RETRAIN, config, folder, model_folder, node, claims)
    logged = _first_attempt(log).value("model_sha256")
    if outcome and logged not in (None, found := model_sha256(model_folder)):
        message = f"The run's model had SHA-256 {logged}, but the one in {model_folder} has {found}."
        outcome.findings.append(Finding("model", message, step=1))
    return outcome


def _caveats(config: Config, log: Log, outcome: Outcome) -> list[Finding]:
    caveats = {}
    if outcome.precision != "fp32":
        caveats["precision"] = "The limits are those of bfloat16, which let small changes of the recipe through."
    if config.system.precision != trainer_precision(log):
        caveats["other-precision"] = (
            f"The run trained in {trainer_precision(log)}, and another precision's weights drift from the run's. "
            "So even an honest run can fail. Leave out system.precision to use the same."
        )
    if Path(config.model.name).is_dir() and not log.first("model_sha256"):
        caveats["model"] = f"The starting model is whatever the folder {Path(config.model.name).absolute()} holds."
    if not all("seeded_draw" in step for step in outcome.steps):
        caveats["draws"] = (
            "The engine's random numbers cannot be computed again, so its draws were judged by statistics alone. "
            "Answers that were picked from a few more would pass."
        )
    return [Finding(rule, message, status="warning") for rule, message in caveats.items()]


def _print(result: CheckResult, outcome: Outcome, run_steps: int, as_json: bool) -> None:
    false_step = min((one.step for one in result.findings if one.is_failure and one.step), default=None)
    confirmed = min(len(outcome.steps), (false_step or run_steps + 1) - 1)
    if as_json:
        summary = {"confirmed": result.passed, "first_false_step": false_step, "confirmed_steps": confirmed}
        details = {
            "precision": outcome.precision,
            "limits": asdict(ROUNDING[outcome.precision]),
            "steps": outcome.steps,
        }
        print(json.dumps(result.as_json() | summary | {"run_steps": run_steps} | details))
    elif result.passed:
        print(f"Replay: CONFIRMED, {confirmed} of the run's {run_steps} steps", *result.lines(), sep="\n  ")
    else:
        first = f" Step {false_step} is the first that is false." if false_step else ""
        print(f"Replay: FAILED.{first}", *result.lines(), sep="\n  ")
