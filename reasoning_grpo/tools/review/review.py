"""Run every test of a submission."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from reasoning_grpo.config.secrets import redact
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import defining_files
from reasoning_grpo.models.pins import model_sha256
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.audit import audit_run
from reasoning_grpo.tools.review.duration import audit_seconds, in_words, replay_seconds
from reasoning_grpo.tools.review.layout import layout_findings, submission_roots
from reasoning_grpo.tools.review.manifest import check_manifest
from reasoning_grpo.tools.review.mlperf_checker import is_official
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.regrading import audit_verifier
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, find_run_sets, records_of
from reasoning_grpo.tools.review.score import Score, score_runs
from reasoning_grpo.verifier.grading import Verifier
from reasoning_grpo.verifier.rewards import import_reward

NO_RECORDS = "Official MLPerf logs come without records."


@dataclass(frozen=True)
class Options:
    replay: bool = False
    system: Sequence[str] = ()  # the overrides to replay with
    reward: str | None = None
    references: References | None = None
    steps: int | None = None  # after which each replay stops
    weights: Path | None = None  # a folder with passing weights that were handed in apart
    confirms_weights: bool = True


def review_results(path: Path, options: Options) -> Iterator[CheckResult]:
    """Review a submission, an unpacked package or a run. Yield one result per test."""
    if options.reward:
        import_reward(options.reward)
    sets = find_run_sets([path])
    _announce([log for runs in sets for log in runs.logs if log.is_ours], options)
    yield from _files(path, sets)
    with audit_verifier() as verifier:
        for runs in sets:
            score = score_runs(runs, options.references)
            yield from (replace(result, test="check") for result in score.checks)
            yield from (audits := [_audit(log, verifier, options.reward) for log in runs.logs])
            yield from _score(score, runs, runs.folder or path)
            for log, audit in zip(runs.logs, audits, strict=True):
                if log.rules.keeps_passing_weights and log.seed_draw and log.succeeded:
                    yield _passing_weights(log, audit, options)
            yield from map(partial(_replay, options=options), runs.logs, audits)


def _announce(logs: Sequence[Log], options: Options) -> None:
    estimate = f"Estimate: about {in_words(audit_seconds(logs))} to audit {len(logs)} runs"
    if options.replay:
        estimate += f", and {in_words(replay_seconds(logs, options.steps))} to replay them on a system like theirs"
    print(f"{estimate}.", file=sys.stderr, flush=True)


def _skipped(test: str, path: Path, reason: str) -> CheckResult:
    return CheckResult(path, [Finding(test, reason, status="skipped")], test)


def _files(path: Path, sets: Sequence[RunSet]) -> Iterator[CheckResult]:
    roots = submission_roots(path, sets)
    checked = {runs.manifest.path: runs.manifest for runs in sets if runs.manifest}
    yield from (checked.get(root) or check_manifest(root) for root in roots)
    if findings := list(layout_findings(path, sets, roots)):
        yield CheckResult(path, findings, "layout")


def _audit(log: Log, verifier: Verifier, reward: str | None) -> CheckResult:
    if is_official(log):
        return _skipped("audit", log.path, NO_RECORDS)
    return replace(audit_run(log, verifier, reward), test="audit")


def _score(score: Score, runs: RunSet, subject: Path) -> Iterator[CheckResult]:
    if not runs.folder and len(runs.logs) < MIN_RUNS:
        reason = f"A score needs {MIN_RUNS} runs, and this is no submission."
        if draw := runs.logs[0].seed_draw:
            reason += f" The run is one of the {draw.runs} of a submission, which this verdict does not cover."
        yield _skipped("score", subject, reason)
        return
    if failures := [finding for finding in score.verdict.failures if finding.rule == "rcp"]:
        yield CheckResult(subject, failures, "RCP test")
    elif score.convergence:
        yield CheckResult(subject, [], "RCP test", score.convergence.explanation)
    else:
        yield _skipped("RCP test", subject, score.rcp_test.removeprefix("Skipped: "))
    low, high = score.interval or (0, 0)
    summary = f"{score.minutes:.2f} minutes, 95% interval {low:.2f} to {high:.2f}" if score.minutes else ""
    yield CheckResult(subject, score.findings, "score", summary)


def _passing_weights(log: Log, audit: CheckResult, options: Options) -> CheckResult:
    own, logged = records_of(log).passing_weights, log.value("passing_weights_sha256")
    if not logged:
        return _skipped("weights", log.path, "The run logged no hash of its passing weights.")
    if not (options.confirms_weights and (own.exists() or options.weights)):
        return _skipped("weights", log.path, "Give the passing weights with --weights to confirm the last evaluation.")
    from reasoning_grpo.tools.review.replay.weights import confirm_passing_evaluation  # imports torch

    given = [options.weights, *sorted(options.weights.rglob(own.name))] if options.weights else []
    if not (weights := next((folder for folder in (own, *given) if _sha256(folder) == logged), None)):
        if not own.exists():
            return _skipped("weights", log.path, f"No model in {options.weights} has the logged hash.")
        return CheckResult(log.path, [Finding("weights", "These are not the logged weights.", file=own)], "weights")
    try:
        return replace(confirm_passing_evaluation(log, weights, options.system, audit), test="weights")
    except BadInput as error:
        return CheckResult(log.path, [Finding("weights", redact(f"They could not be tested. {error}", []))], "weights")


def _sha256(model: Path) -> str | None:
    try:
        return model_sha256(model) if all(path.parent == model for path in defining_files(model)) else None
    except (BadInput, OSError):  # it is no whole model
        return None


def _replay(log: Log, audit: CheckResult, options: Options) -> CheckResult:
    if is_official(log):
        return _skipped("replay", log.path, NO_RECORDS)
    if log.is_ours and not log.rules.records_tokens:
        return _skipped("replay", log.path, f"Runs under rules version {log.rules.version} recorded no token ids.")
    if not options.replay:
        return _skipped("replay", log.path, "Add --replay to confirm that the model wrote the records.")
    from reasoning_grpo.tools.review.replay.run import Extent, replay_log  # imports torch

    try:
        replayed = replay_log(log, options.system, Extent(options.steps), to_stderr=True, audit=audit)
    except BadInput as error:  # a failure, or a log could escape the test by naming a model that nobody has
        message = redact(f"It could not be replayed. {error}", [])
        return CheckResult(log.path, [Finding("replay", message)], "replay")
    assert replayed
    summary = f"confirmed {replayed.summary}; draws tested by {replayed.outcome.evidence}"
    return replace(replayed.result, test="replay", summary=summary)
