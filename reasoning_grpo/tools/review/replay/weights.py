"""Confirm a run's passing evaluation from its passing weights. Nothing is trained, so nothing drifts."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from reasoning_grpo.files import user_path
from reasoning_grpo.models.export import copy_description
from reasoning_grpo.models.files import weight_files
from reasoning_grpo.models.pins import require_named_model
from reasoning_grpo.runtime.launch.model import ready_model
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.replay.claims import claims_of, trainer_precision
from reasoning_grpo.tools.review.replay.run import caveats_of, run_on_ranks
from reasoning_grpo.tools.review.replay.system import plain_config

CONFIRM = "reasoning_grpo.tools.review.replay.retraining:confirm_evaluation"
INDEX = "model.safetensors.index.json"


def confirm_passing_evaluation(log: Log, weights: Path, overrides: Sequence[str], audit: CheckResult) -> CheckResult:
    """Test that these weights wrote the evaluation's tokens. `audit` has graded their text, and found the accuracy."""
    config, claims = plain_config(log, overrides), claims_of(log)
    if not (claims.steps and claims.steps[-1].is_evaluated):
        return CheckResult(log.path, [Finding("records", "The log does not end with an evaluated step.")])
    step, accuracy = claims.steps[-1].step, log.all("eval_accuracy")[-1].value
    if failures := [finding for finding in audit.failures if finding.step in (None, step)]:
        return CheckResult(log.path, failures)

    initial_model = ready_model(config, for_training=True)
    if not user_path(config.model.name).is_absolute():
        require_named_model(config.model, initial_model)
    with tempfile.TemporaryDirectory() as scratch:
        # Only the tensors are the submitter's. The architecture and the tokenizer are the benchmark's.
        copy_description(initial_model, Path(scratch), "float32" if trainer_precision(log) == "fp32" else "bfloat16")
        for path in (weights / INDEX, *weight_files(weights)):
            (Path(scratch) / path.name).symlink_to(path.absolute())
        outcome = run_on_ranks(CONFIRM, config, Path(scratch), claims, to_stderr=True)
    assert outcome
    caveats = [caveat for caveat in caveats_of(outcome) if caveat.rule != "precision"]
    summary = f"the passing weights wrote the evaluation of step {step}, whose accuracy is {accuracy:.3f}"
    return CheckResult(log.path, [*outcome.findings, *caveats], summary=summary)
