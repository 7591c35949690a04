"""Measure the accuracy of a run's passing weights. Nothing is trained, so nothing drifts."""

import tempfile
from pathlib import Path

from reasoning_grpo.files import user_path
from reasoning_grpo.models.export import copy_description
from reasoning_grpo.models.files import weight_files
from reasoning_grpo.models.pins import require_named_model
from reasoning_grpo.runtime.launch.model import ready_model
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.replay.claims import Outcome
from reasoning_grpo.tools.review.replay.run import ReplayOptions, reviewed_claims, run_on_ranks
from reasoning_grpo.tools.review.replay.system import plain_config

MEASURE = "reasoning_grpo.tools.review.replay.retraining:measure_passing_weights"
INDEX = "model.safetensors.index.json"


def measure_weights(log: Log, weights: Path, options: ReplayOptions, audit: CheckResult) -> Outcome:
    """Generate the last evaluation again. `audit` has graded the logged one."""
    config, claims = plain_config(log, options.overrides), reviewed_claims(log, options)
    if not (claims.steps and claims.steps[-1].is_evaluated):
        return Outcome(findings=[Finding("records", "The log does not end with an evaluated step.")])
    if failures := [finding for finding in audit.failures if finding.step in (None, len(claims.steps))]:
        return Outcome(findings=failures)

    initial_model = ready_model(config, for_training=True)
    if not user_path(config.model.name).is_absolute():
        require_named_model(config.model, initial_model)
    with tempfile.TemporaryDirectory() as scratch:
        # Only the tensors are the submitter's. The architecture and the tokenizer are the benchmark's.
        copy_description(initial_model, Path(scratch), "float32")
        for path in (weights / INDEX, *weight_files(weights)):
            (Path(scratch) / path.name).symlink_to(path.absolute())
        outcome = run_on_ranks(MEASURE, config, Path(scratch), claims, to_stderr=True)
    assert outcome
    return outcome
