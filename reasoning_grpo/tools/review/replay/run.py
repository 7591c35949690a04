"""Run `replay`: audit a run, train it again on its records, and return the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.config.rounding import ROUNDING, lowest_rounding
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.models.pins import model_sha256, require_named_model
from reasoning_grpo.runtime.launch.console import kept_console
from reasoning_grpo.runtime.launch.jobs import job_folder, run_job
from reasoning_grpo.runtime.launch.model import ready_model
from reasoning_grpo.runtime.launch.nodes import this_node
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, printable
from reasoning_grpo.tools.review.audit.regrading import audit_verifier
from reasoning_grpo.tools.review.audit.run_audit import audit_run
from reasoning_grpo.tools.review.replay.checkpoint import find_checkpoint, kept_steps
from reasoning_grpo.tools.review.replay.claims import (
    Claims,
    Outcome,
    claims_of,
    trainer_precision,
)
from reasoning_grpo.tools.review.replay.system import first_attempt, replay_config
from reasoning_grpo.tools.review.rules.run_rules import run_findings
from reasoning_grpo.tools.review.run_sets import find_run_sets, records_of

RETRAIN = "reasoning_grpo.tools.review.replay.retraining:retrain"
# The rules of `check` that say which model, problems and engine a log stands for, and that its steps are all there.
PREMISES = ("closed-division", "definition", "data", "model", "config", "platform", "samples", "sequence")


@dataclass(frozen=True)
class Replayed:
    result: CheckResult
    outcome: Outcome
    run_steps: int
    first_step: int = 1  # that could be confirmed

    @property
    def first_false_step(self) -> int | None:
        return min((finding.step for finding in self.result.failures if finding.step), default=None)

    @property
    def confirmed_steps(self) -> int:
        return self._steps_before(self.first_false_step, self.outcome.first_undecided_step)

    @property
    def undecided_steps(self) -> int:
        return self._steps_before(self.first_false_step) - self.confirmed_steps

    @property
    def summary(self) -> str:
        start = f" from step {self.first_step}" if self.first_step > 1 else ""
        undecided = f", and {self.undecided_steps} are undecided" if self.undecided_steps else ""
        return f"{self.confirmed_steps} of the run's {self.run_steps} steps{start}{undecided}"

    def _steps_before(self, *ends: int | None) -> int:
        end = min(filter(None, ends), default=self.run_steps + 1)
        return sum(self.first_step <= step["step"] < end for step in self.outcome.steps)


@dataclass(frozen=True)
class Extent:
    """The part of a run to replay."""

    last_step: int | None = None
    checkpoint: int | None = None  # the step whose checkpoint to start from
    quick: bool = False  # of the evaluations, only the last


def replay_log(
    log: Log, overrides: Sequence[str], extent: Extent, to_stderr: bool, audit: CheckResult | None = None
) -> Replayed | None:
    """Return the verdict on node 0, and None on the other nodes. Only the ranks' progress is printed."""
    config, run, claims = replay_config(log, overrides), records_of(log), claims_of(log)
    claimed = claims.steps
    if run.rollouts(1).exists() and not run.rollout_tokens(1).exists():
        raise BadInput(
            f"{printable(run.path)} has no token ids for its first step. It was made before runs recorded them, or "
            "rollout_tokens/ was left out of this copy. So it cannot be replayed, though `audit` still checks it."
        )
    start = extent.checkpoint or 0
    checkpoint = find_checkpoint(run, start, config.system.has_custom_trainer) if start else None
    first_step = start + 1 + config.rollout.max_lag if start else 1  # older weights began the steps before
    if start and first_step > len(claimed[: extent.last_step]):
        raise BadInput(f"--from-checkpoint {start} leaves no step to confirm. Choose an earlier one, or raise --steps.")
    if not audit:
        with audit_verifier() as verifier:
            audit = audit_run(log, verifier, last_step=extent.last_step)
    findings = audit.findings + [found for found in run_findings(log) if found.rule in PREMISES and found.is_failure]
    # Records that disagree are false already, but an earlier step may be false too.
    sound = min(((finding.step or 1) - 1 for finding in findings if finding.is_failure), default=len(claimed))
    claims.steps, claims.start, claims.checkpoint = claimed[:sound][: extent.last_step], start, checkpoint
    if skipped := [claim for claim in claims.steps[start:] if claim.is_evaluated][:-1] if extent.quick else []:
        message = f"With --quick, the {len(skipped)} evaluations before the last were audited but not replayed."
        findings.append(Finding("quick", message, status="warning"))
    for claim in skipped:
        claim.is_evaluated = False
    precision = lowest_rounding(claims.precisions)
    untested = Outcome(precision=precision, limits=ROUNDING[precision])
    outcome = _retrain(config, log, claims, to_stderr) if claims.steps[start:] else untested
    if outcome is None:
        return None
    if not claimed:
        findings.append(Finding("records", "The log holds no step."))
    caveats = [*_replay_caveats(config, log, outcome), *caveats_of(outcome)]
    return Replayed(CheckResult(log.path, [*outcome.findings, *findings, *caveats]), outcome, len(claimed), first_step)


def find_log(path: Path) -> Log:
    logs = [log for runs in find_run_sets([path]) for log in runs.logs]
    if len(logs) > 1:
        raise BadInput(f"{path} holds {len(logs)} runs. Give one at a time, such as {printable(logs[0].path)}.")
    if not logs[0].is_ours:
        raise BadInput(f"{path} is not a run of this benchmark. Give a run's folder.")
    return logs[0]


def run_on_ranks(task: str, config: Config, model_folder: Path, claims: Claims, to_stderr: bool) -> Outcome | None:
    node = this_node(config)
    with job_folder(config, node) as folder, kept_console(config, folder, node.number, all_to_stderr=to_stderr):
        return run_job(task, config, folder, model_folder, node, claims)


def _retrain(config: Config, log: Log, claims: Claims, to_stderr: bool) -> Outcome | None:
    model_folder = ready_model(config, for_training=True)
    if not user_path(config.model.name).is_absolute():  # a run logs a local model by its absolute path
        require_named_model(config.model, model_folder)
    outcome = run_on_ranks(RETRAIN, config, model_folder, claims, to_stderr)
    logged = first_attempt(log).value("model_sha256")
    if outcome and logged not in (None, found := model_sha256(model_folder)):
        message = f"The run's model had SHA-256 {logged}, but the one in {model_folder} has {found}."
        outcome.findings.append(Finding("model", message, step=1))
    return outcome


def caveats_of(outcome: Outcome) -> list[Finding]:
    """Say where the evidence was weak."""
    caveats = {}
    if outcome.precision != "fp32":
        caveats["precision"] = "The limits are those of bfloat16, which let small changes of the recipe through."
    if unseeded := outcome.tokens - outcome.recomputed_tokens:
        caveats["draws"] = (
            f"{unseeded:,} of {outcome.tokens:,} tokens do not follow the sampling rule, so they were tested by "
            "statistics alone. Completions that were picked as the best of a few would pass."
        )
    if outcome.outliers:
        caveats["outliers"] = f"{outcome.outliers} isolated tokens were far off, which is few enough for rounding."
    return [Finding(rule, message, status="warning") for rule, message in caveats.items()]


def _replay_caveats(config: Config, log: Log, outcome: Outcome) -> list[Finding]:
    caveats = {}
    if undecided := outcome.first_undecided_step:
        caveats["drift"] = (
            f"From step {undecided} on, the replay's weights have drifted too far from the run's to confirm a step. "
            "Those steps were tested only for a sudden departure, and for draws that miss their seeds."
        )
        if later := [step for step in kept_steps(records_of(log)) if step > outcome.steps[0]["step"]]:
            caveats["drift"] += f" --from-checkpoint starts again at step {' or '.join(map(str, later))}."
    if config.system.precision != trainer_precision(log):
        caveats["other-precision"] = (
            f"The run trained in {trainer_precision(log)}, and another precision's weights drift from the run's "
            "sooner. Leave out system.precision to use the same."
        )
    if (model_path := user_path(config.model.name)).is_dir() and not log.first("model_sha256"):
        caveats["model"] = f"The initial checkpoint is whatever the folder {model_path.absolute()} holds."
    return [Finding(rule, message, status="warning") for rule, message in caveats.items()]
