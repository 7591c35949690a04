"""The tests of a review that run the model, and whether they confirm a result's accuracy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reasoning_grpo.config.secrets import redact
from reasoning_grpo.environments.classes import is_custom
from reasoning_grpo.errors import BadInput, OutOfMemory
from reasoning_grpo.models.folders import defining_files, model_sha256
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, skipped
from reasoning_grpo.tools.review.host_faults import require_means_to_replay
from reasoning_grpo.tools.review.replay.claims import Outcome, ReplayOptions
from reasoning_grpo.tools.review.replay.limits import IMPLAUSIBLE_RESULT
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official
from reasoning_grpo.tools.review.run_sets import RunSet, records_of
from reasoning_grpo.tools.review.scoring.references import References
from reasoning_grpo.tools.review.scoring.set_score import Score

NO_RECORDS = "Official MLPerf logs come without records."
NO_ENVIRONMENT = "It needs the run's custom environment, named with --environment."
BELOW_TARGET = "a measured accuracy is too far below the target"
GAINS = {
    "accuracy": "the logged accuracies are higher than the measured ones",
    "length": "the recorded completions are shorter than those that were generated again",
}


@dataclass(frozen=True)
class Options:
    replay: bool = False
    of_replay: ReplayOptions = ReplayOptions()  # noqa: RUF009 - it is frozen. Its custom code serves the audit too.
    references: References | None = None
    weights: Path | None = None  # a folder with passing weights that were handed in apart
    runs_the_model: bool = True
    for_package: bool = False  # the submission is about to be handed in


def confirm_runs(runs: RunSet, score: Score, audits: Sequence[CheckResult], options: Options) -> Iterator[CheckResult]:
    """Test each run, and then all together. A result whose accuracy stays unconfirmed loses its rank."""
    runs_as_scored = zip(runs.logs, score.runs.logs, audits, strict=True)
    tested = [_RunTests(log, as_scored, audit, options) for log, as_scored, audit in runs_as_scored]
    yield from (run.weights() for run in tested if run.keeps_weights)
    yield from (run.replay() for run in tested)
    if any(run.p_values for run in tested):
        yield _outcome(tested, runs.folder or runs.logs[0].path)

    reasons = {run.why_unconfirmed for run in tested if run.as_scored.succeeded and run.log.is_ours} - {""}
    if not options.replay:  # then only what was measured counts against a result
        reasons &= {BELOW_TARGET}
    if reasons and not score.unranked_because:
        score.unranked_because = f"Its accuracy is unconfirmed: {', and '.join(sorted(reasons))}."
        score.findings.append(Finding("unranked", score.unranked_because, status="warning"))


def combined_p_value(p_values: Sequence[float]) -> float:
    """Apply Fisher's method."""
    from scipy.special import gammaincc  # slow to import

    return float(gammaincc(len(p_values), -sum(math.log(max(p_value, 1e-300)) for p_value in p_values)))


def _outcome(tested: Sequence["_RunTests"], subject: Path) -> CheckResult:
    """A gain that is too small to show in one run shows in all of them together."""
    findings = []
    for name, fault in GAINS.items():
        p_values = [run.p_values[name] for run in tested if name in run.p_values]
        if p_values and (p_value := combined_p_value(p_values)) < IMPLAUSIBLE_RESULT:
            message = f"Over all runs, {fault}. The p-value is under {max(p_value, 1e-30):.0e}."
            findings.append(Finding(f"measured_{name}", message))
    confirmed = sum(not run.why_unconfirmed for run in tested)
    passing = sum(run.as_scored.succeeded for run in tested)
    summary = f"accuracy confirmed in {confirmed} of the {passing} runs that reached the target"
    return CheckResult(subject, findings, "outcome", summary, {"confirmed": confirmed, "passing": passing})


class _RunTests:
    def __init__(self, log: Log, as_scored: Log, audit: CheckResult, options: Options) -> None:
        self.log, self.as_scored, self._audit, self._options = log, as_scored, audit, options
        self._passing_weights: Path | None = None
        self._of_weights, self._of_replay = Outcome(), Outcome()
        self._lacks_environment = is_custom(log.value("environment.name")) and not options.of_replay.environment

    @property
    def keeps_weights(self) -> bool:
        return bool(self.log.rules.keeps_passing_weights and self.log.seed_plan and self.log.succeeded)

    @property
    def p_values(self) -> dict[str, float]:
        return self._of_weights.p_values | self._of_replay.p_values

    @property
    def why_unconfirmed(self) -> str:
        """The replayed weights decide where they can, since a submitter can tune the passing ones off the clock."""
        if self._of_replay.has_own_weights is False:
            return "a replay that drifted could not trace the passing weights to this training"
        is_last_evaluation = len(self.as_scored.curve()) == len(self.log.curve())
        if accuracy := self._of_replay.accuracy or (is_last_evaluation and self._of_weights.accuracy):
            return "" if accuracy.is_confirmed else BELOW_TARGET
        if self._lacks_environment:
            return "its custom environment was not run"
        if self.log.value("verifier.reward") and not self._options.of_replay.reward:
            return "its custom reward function was not run"
        return "a replay did not reach the passing evaluation, so the result waits for its passing weights"

    def weights(self) -> CheckResult:
        log, folder = self.log, self._options.weights
        own, logged = records_of(log).passing_weights, log.value("passing_weights_sha256")
        if not logged:
            return skipped("weights", log.path, "The run logged no hash of its passing weights.")
        if not (own.exists() or folder):
            return skipped("weights", log.path, "The passing weights were not handed in.")
        given = [folder, *sorted(folder.rglob(own.name))] if folder else []
        if not (weights := next((model for model in (own, *given) if _sha256(model) == logged), None)):
            if not own.exists():
                return skipped("weights", log.path, "No model under --weights has the logged hash.")
            return CheckResult(log.path, [Finding("weights", "These are not the logged weights.", file=own)], "weights")
        if self._lacks_environment:
            return skipped("weights", log.path, NO_ENVIRONMENT)
        from reasoning_grpo.tools.review.replay.replaying import measure_weights  # imports torch

        try:
            self._of_weights = outcome = measure_weights(log, weights, self._options.of_replay, self._audit)
        except (BadInput, OutOfMemory) as error:
            return self._failure("weights", "They could not be tested.", error)
        self._passing_weights = weights
        if not (outcome.accuracy or outcome.findings):
            return skipped("weights", log.path, "The accuracy needs the run's reward function, named with --reward.")
        return CheckResult(log.path, outcome.findings, "weights", str(outcome.accuracy))

    def replay(self) -> CheckResult:
        log = self.log
        if is_official(log):
            return skipped("replay", log.path, NO_RECORDS)
        if log.is_ours and not log.rules.records_tokens:
            return skipped("replay", log.path, f"Runs under rules version {log.rules.version} recorded no token ids.")
        if not self._options.replay:
            return skipped("replay", log.path, "Add --replay to confirm that the model wrote the records.")
        if self._lacks_environment:
            return skipped("replay", log.path, NO_ENVIRONMENT)
        from reasoning_grpo.tools.review.replay.replaying import replay_log  # imports torch

        try:
            options = replace(self._options.of_replay, as_scored=self.as_scored, passing_weights=self._passing_weights)
            replayed = replay_log(log, options, to_stderr=True, audit=self._audit)
        except (BadInput, OutOfMemory) as error:
            return self._failure("replay", "It could not be replayed.", error)
        assert replayed
        self._of_replay = outcome = replayed.outcome
        parts = [f"confirmed {replayed.summary}", f"draws tested by {outcome.evidence}"]
        if outcome.accuracy:
            parts.append(str(outcome.accuracy))
        if outcome.cosine is not None:
            parts.append(f"cosine with the passing weights {outcome.cosine:.3f}")
        counts = {
            "confirmed": replayed.confirmed_steps,
            "undecided": replayed.undecided_steps,
            "steps": replayed.run_steps,
            "regenerated": outcome.regenerated,
            "own weights": int(bool(outcome.has_own_weights)),
        }
        summary = "; ".join(parts)
        return replace(replayed.result, test="replay", summary=summary, counts=counts, evidence=outcome.evidence)

    def _failure(self, test: str, cause: str, error: BadInput | OutOfMemory) -> CheckResult:
        """Fail a test that could not be made, or a log could escape it by naming a model that nobody has."""
        require_means_to_replay(self.log, self._audit, error)
        return CheckResult(self.log.path, [Finding(test, redact(f"{cause} {error}", []))], test)


def _sha256(model: Path) -> str | None:
    try:
        return model_sha256(model) if all(path.parent == model for path in defining_files(model)) else None
    except (BadInput, OSError):  # it is no whole model
        return None
