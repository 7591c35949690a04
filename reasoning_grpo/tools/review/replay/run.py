"""Run `replay`: audit a run, train it again on its records, and return the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.config.rounding import ROUNDING, lowest_rounding
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.models.pins import model_sha256, require_named_model
from reasoning_grpo.runtime.launch.console import kept_console
from reasoning_grpo.runtime.launch.jobs import job_folder, run_job
from reasoning_grpo.runtime.launch.model import ready_model
from reasoning_grpo.runtime.launch.nodes import this_node
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, printable
from reasoning_grpo.tools.review.audit import audit_run, logged_attempts
from reasoning_grpo.tools.review.regrading import AUDIT_SECONDS
from reasoning_grpo.tools.review.replay.claims import (
    Claims,
    Outcome,
    logged_precisions,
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

    @property
    def first_false_step(self) -> int | None:
        return min((finding.step for finding in self.result.failures if finding.step), default=None)

    @property
    def confirmed_steps(self) -> int:
        return min(len(self.outcome.steps), (self.first_false_step or self.run_steps + 1) - 1)


def replay_log(log: Log, overrides: Sequence[str], steps: int | None, quick: bool, to_stderr: bool) -> Replayed | None:
    """Return the verdict on node 0, and None on the other nodes. Only the ranks' progress is printed."""
    config, run, claimed = _replay_config(log, overrides), records_of(log), step_claims(log)
    if run.rollouts(1).exists() and not run.rollout_tokens(1).exists():
        raise BadInput(
            f"{printable(run.path)} has no token ids for its first step. It was made before runs recorded them, or "
            "rollout_tokens/ was left out of this copy. So it cannot be replayed, though `audit` still checks it."
        )
    with Verifier(seconds=AUDIT_SECONDS) as verifier:
        findings = audit_run(log, verifier, last_step=steps).findings
    findings += [finding for finding in run_findings(log) if finding.rule in PREMISES and finding.is_failure]
    # Records that disagree are false already, but an earlier step may be false too.
    sound = min(((finding.step or 1) - 1 for finding in findings if finding.is_failure), default=len(claimed))
    claims = Claims(
        run=run.path.absolute(),
        steps=claimed[:sound][:steps],
        precisions=logged_precisions(log),
        widens_mismatch=log.rules.widens_mismatch,
    )
    if skipped := [claim for claim in claims.steps if claim.is_evaluated][:-1] if quick else []:
        message = f"With --quick, the {len(skipped)} evaluations before the last were audited but not replayed."
        findings.append(Finding("quick", message, status="warning"))
    for claim in skipped:
        claim.is_evaluated = False
    precision = lowest_rounding(claims.precisions)
    outcome = (
        _retrain(config, log, claims, to_stderr)
        if claims.steps
        else Outcome(precision=precision, limits=ROUNDING[precision])
    )
    if outcome is None:
        return None
    if not claimed:
        findings.append(Finding("records", "The log holds no step."))
    result = CheckResult(log.path, [*outcome.findings, *findings, *_caveats(config, log, outcome)])
    return Replayed(result, outcome, len(claimed))


def find_log(path: Path) -> Log:
    logs = [log for runs in find_run_sets([path]) for log in runs.logs]
    if len(logs) > 1:
        raise BadInput(f"{path} holds {len(logs)} runs. Give one at a time, such as {printable(logs[0].path)}.")
    if not logs[0].is_ours:
        raise BadInput(f"{path} is not a run of this benchmark. Give a run's folder.")
    return logs[0]


def _replay_config(log: Log, overrides: Sequence[str]) -> Config:
    """Put the logged recipe on this system. The run's system keys are dropped: they can name code or hold a secret."""
    config, changes = logged_config(log), read_changes(overrides)
    model_path = user_path(config.model.name)  # a package writes a home folder as ~
    model_moved = model_path.is_absolute() and not model_path.is_dir()
    for key in changes:
        is_of_this_host = key.startswith(("system.", "submission.", "output_dir", "format_"))
        if not (is_of_this_host or (model_moved and key == "model.name")):
            raise BadInput(f"{key} comes from the run's log. `replay` takes only system keys.")
    if model_moved and "model.name" not in changes:
        raise BadInput(f"The run's model was in {printable(config.model.name)}. Give its folder here with model.name=.")
    defaults = {f"system.{name}": value for name, value in SystemConfig(precision=trainer_precision(log))}
    all_train = {"system.rollout_ranks": 0, "system.engine": "transformers", "system.engine_tensor_parallel": None}
    dither = {"optimizer.dither": _first_attempt(log).value("optimizer.dither") is True}
    return changed(config, defaults | dither | {"resume": False, "output_dir": None} | changes | all_train)


def _first_attempt(log: Log) -> Log:
    """Return the log of the attempt that read the initial checkpoint."""
    return logged_attempts(log)[-1][0]


def _retrain(config: Config, log: Log, claims: Claims, to_stderr: bool) -> Outcome | None:
    node, config = this_node(config), changed(config, {"division": "open"})
    model_folder = ready_model(config, for_training=True)
    if not user_path(config.model.name).is_absolute():  # a run logs a local model by its absolute path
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
    if (model_path := user_path(config.model.name)).is_dir() and not log.first("model_sha256"):
        caveats["model"] = f"The initial checkpoint is whatever the folder {model_path.absolute()} holds."
    if not all("seeded_draw" in step for step in outcome.steps):
        caveats["draws"] = (
            "The engine's random numbers cannot be recomputed, so its sampling was tested by statistics alone. "
            "Completions that were picked as the best of a few would pass."
        )
    return [Finding(rule, message, status="warning") for rule, message in caveats.items()]
