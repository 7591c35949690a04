"""Start the ranks that replay a run or measure its passing weights, and turn what they find into a verdict."""

import secrets
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import PRECISIONS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.launch.host import ready_model
from reasoning_grpo.launch.jobs import job_folder, run_job
from reasoning_grpo.launch.nodes import this_node
from reasoning_grpo.models.folders import model_sha256, require_named_model, weight_files
from reasoning_grpo.models.writing import copy_description
from reasoning_grpo.output.console import kept_console
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, printable
from reasoning_grpo.tools.review.audit.regrading import audit_verifier
from reasoning_grpo.tools.review.audit.run_audit import audit_run, require_importable
from reasoning_grpo.tools.review.records.checkpoint import find_checkpoint, kept_steps
from reasoning_grpo.tools.review.replay.claims import Claims, Outcome, ReplayOptions, claims_of, trainer_precision
from reasoning_grpo.tools.review.replay.system import first_attempt, plain_config, replay_config
from reasoning_grpo.tools.review.rules.run_rules import run_findings
from reasoning_grpo.tools.review.run_sets import records_of

RETRAIN = "reasoning_grpo.tools.review.replay.retraining:retrain"
# The rules of `check` that say which model, problems and engine a log stands for, and that its steps are all there.
PREMISES = ("closed-division", "definition", "data", "model", "config", "platform", "samples", "sequence")
# A run in fp32 stays within these for so many steps, unless its mathematics differs from the replay's.
FP32_STEPS, FP32_ERRORS = 16, {"logprob_gap": 3e-4, "grad_norm_error": 3e-3}
MEASURE = "reasoning_grpo.tools.review.replay.retraining:measure_passing_weights"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Replayed:
    result: CheckResult
    outcome: Outcome
    seed: int
    run_steps: int
    first_step: int  # that could be confirmed
    last_step: int

    @property
    def first_false_step(self) -> int | None:
        return min((finding.step for finding in self.result.failures if finding.step), default=None)

    @property
    def confirmed_steps(self) -> int:
        end = min(filter(None, (self.first_false_step, self.outcome.first_undecided_step)), default=self.run_steps + 1)
        return sum(self.first_step <= step["step"] < end for step in self.outcome.steps)

    @property
    def undecided_steps(self) -> int:
        first = self.outcome.first_undecided_step
        return max(0, self.last_step + 1 - max(first, self.first_step)) if first else 0

    @property
    def summary(self) -> str:
        start = f" from step {self.first_step}" if self.first_step > 1 else ""
        undecided = f", and {self.undecided_steps} are undecided" if self.undecided_steps else ""
        return f"{self.confirmed_steps} of the run's {self.run_steps} steps{start}{undecided}"


def replay_log(log: Log, options: ReplayOptions, to_stderr: bool, audit: CheckResult | None = None) -> Replayed | None:
    """Return the verdict on node 0, and None on the other nodes. Only the ranks' progress is printed."""
    config, run, claims = replay_config(log, options.overrides), records_of(log), _reviewed_claims(log, options)
    claimed = claims.steps
    if run.rollouts(1).exists() and not run.rollout_tokens(1).exists():
        raise BadInput(
            f"{printable(run.path)} has no token ids for its first step. It was made before runs recorded them, or "
            "rollout_tokens/ was left out of this copy. So it cannot be replayed, though `audit` still checks it."
        )
    start = options.checkpoint or 0
    checkpoint = find_checkpoint(run, start, config.system.has_custom_trainer) if start else None
    first_step = start + 1 + config.rollout.max_lag if start else 1  # older weights began the steps before
    if start and first_step > len(claimed[: options.last_step]):
        raise BadInput(f"--from-checkpoint {start} leaves no step to confirm. Choose an earlier one, or raise --steps.")
    if not audit:
        with audit_verifier() as verifier:
            audit = audit_run(log, verifier, options.reward, options.last_step, options.environment)
    findings = audit.findings + [found for found in run_findings(log) if found.rule in PREMISES and found.is_failure]
    # Records that disagree are false already, but an earlier step may be false too.
    sound = min(((finding.step or 1) - 1 for finding in findings if finding.is_failure), default=len(claimed))
    claims.steps, claims.start, claims.checkpoint = claimed[:sound][: options.last_step], start, checkpoint
    if options.passing_weights and claims.steps == claimed:
        claims.passing_weights = options.passing_weights.absolute()
    if skipped := [claim for claim in claims.steps[start:] if claim.is_evaluated][:-1] if options.quick else []:
        message = f"With --quick, the {len(skipped)} evaluations before the last were audited but not replayed."
        findings.append(Finding("quick", message, status="warning"))
    for claim in skipped:
        claim.is_evaluated = False
    outcome = _retrain(config, log, claims, to_stderr) if claims.steps[start:] else Outcome()
    if outcome is None:
        return None
    if not claimed:
        findings.append(Finding("records", "The log holds no step."))
    findings += _past_fp32(config, log, outcome, config.system.has_custom_trainer and not options.as_scored)
    result = CheckResult(log.path, [*outcome.findings, *findings, *_caveats(config, log, outcome)])
    return Replayed(result, outcome, claims.seed, len(claimed), first_step, len(claims.steps))


def _reviewed_claims(log: Log, options: ReplayOptions) -> Claims:
    """Return the log's claims with the reviewer's own choices."""
    require_importable(options.reward, options.environment)
    claims = claims_of(log, options.as_scored)
    claims.reward, claims.seed = options.reward, secrets.randbelow(2**48) if options.seed is None else options.seed
    return claims


def _run_on_ranks(task: str, config: Config, model_folder: Path, claims: Claims, to_stderr: bool) -> Outcome | None:
    node = this_node(config)
    with job_folder(config, node) as folder, kept_console(config, folder, node.number, all_to_stderr=to_stderr):
        return run_job(task, config, folder, model_folder, node, claims)


def _initial_model(config: Config) -> Path:
    folder = ready_model(config, for_training=True)
    if not user_path(config.model.name).is_absolute():  # a run logs a local model by its absolute path
        require_named_model(config.model, folder)
    return folder


def _retrain(config: Config, log: Log, claims: Claims, to_stderr: bool) -> Outcome | None:
    model_folder = _initial_model(config)
    outcome = _run_on_ranks(RETRAIN, config, model_folder, claims, to_stderr)
    logged = first_attempt(log).value("model_sha256")
    if outcome and logged not in (None, found := model_sha256(model_folder)):
        message = f"The run's model had SHA-256 {logged}, but the one in {model_folder} has {found}."
        outcome.findings.append(Finding("model", message, step=1))
    return outcome


def _caveats(config: Config, log: Log, outcome: Outcome) -> list[Finding]:
    """Say where the evidence was weak."""
    caveats = {}
    if undecided := outcome.first_undecided_step:
        caveats["drift"] = (
            f"From step {undecided} on, two replays of the same tokens disagree too much to confirm or refute a step. "
            "Only the passing weights can confirm the accuracy."
        )
        if later := [step for step in kept_steps(records_of(log)) if step >= undecided - 1]:
            caveats["drift"] += f" --from-checkpoint starts again at step {' or '.join(map(str, later))}."
    if outcome.accuracy and not outcome.accuracy.is_confirmed:
        caveats["unconfirmed"] = f"The measured accuracy, {outcome.accuracy.measured:.3f}, is far below the target."
    if unseeded := outcome.tokens - outcome.recomputed_tokens:
        caveats["draws"] = (
            f"{unseeded:,} of {outcome.tokens:,} tokens do not follow the sampling rule, so they were tested by "
            "statistics alone."
        )
    if config.system.precision != trainer_precision(log):
        caveats["other-precision"] = (
            f"The run trained in {trainer_precision(log)}, and another precision's weights drift from the run's "
            "sooner. Leave out system.precision to use the same."
        )
    if (model_path := user_path(config.model.name)).is_dir() and not log.first("model_sha256"):
        caveats["model"] = f"The initial checkpoint is whatever the folder {model_path.absolute()} holds."
    return [Finding(rule, message, status="warning") for rule, message in caveats.items()]


def _past_fp32(config: Config, log: Log, outcome: Outcome, checks_a_port: bool) -> list[Finding]:
    """Compare fp32 closely. A lower precision would explain a difference, so only a ported trainer fails."""
    if config.system.precision == "fp32" and all(log.value(key) == "fp32" for key in PRECISIONS):
        for metrics, (name, limit) in product(outcome.steps[:FP32_STEPS], FP32_ERRORS.items()):
            if metrics.get(name, 0) > limit:
                step = int(metrics["step"])
                fault = f"From step {step} on, {name} is past fp32's rounding, at {metrics[name]:.2g}."
                if checks_a_port:
                    return [Finding(name, fault, step=step)]
                return [Finding("precision", f"{fault} The run may not compute what its log says.", status="warning")]
    return []


def measure_weights(log: Log, weights: Path, options: ReplayOptions, audit: CheckResult) -> Outcome:
    """Generate the last evaluation again. `audit` has graded the logged one."""
    config, claims = plain_config(log, options.overrides), _reviewed_claims(log, options)
    if not (claims.steps and claims.steps[-1].is_evaluated):
        return Outcome(findings=[Finding("records", "The log does not end with an evaluated step.")])
    if failures := [finding for finding in audit.failures if finding.step in (None, len(claims.steps))]:
        return Outcome(findings=failures)

    with tempfile.TemporaryDirectory() as scratch:
        # Only the tensors are the submitter's. The architecture and the tokenizer are the benchmark's.
        copy_description(_initial_model(config), Path(scratch), "float32")
        for path in (weights / INDEX, *weight_files(weights)):
            (Path(scratch) / path.name).symlink_to(path.absolute())
        outcome = _run_on_ranks(MEASURE, config, Path(scratch), claims, to_stderr=True)
    assert outcome
    return outcome
