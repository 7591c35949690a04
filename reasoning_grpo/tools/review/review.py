"""Run every test of a submission."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reasoning_grpo.config.secrets import redact
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.audit import audit_run
from reasoning_grpo.tools.review.layout import layout_findings, submission_roots
from reasoning_grpo.tools.review.manifest import check_manifest
from reasoning_grpo.tools.review.mlperf_checker import is_official
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.regrading import AUDIT_SECONDS
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, find_run_sets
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


def review_results(path: Path, options: Options) -> Iterator[CheckResult]:
    """Review a submission, an unpacked package or a run. Yield one result per test."""
    if options.reward:
        import_reward(options.reward)
    sets = find_run_sets([path])
    yield from _files(path, sets)
    with Verifier(seconds=AUDIT_SECONDS) as verifier:
        for runs in sets:
            score = score_runs(runs, options.references)
            yield from (replace(result, test="check") for result in score.checks)
            yield from (_audit(log, verifier, options.reward) for log in runs.logs)
            yield from _score(score, runs, runs.folder or path)
            yield from (_replay(log, options) for log in runs.logs)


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


def _replay(log: Log, options: Options) -> CheckResult:
    if is_official(log):
        return _skipped("replay", log.path, NO_RECORDS)
    if log.is_ours and not log.rules.records_tokens:
        return _skipped("replay", log.path, f"Runs under rules version {log.rules.version} recorded no token ids.")
    if not options.replay:
        return _skipped("replay", log.path, "Add --replay to confirm that the model wrote the records.")
    from reasoning_grpo.tools.review.replay.run import replay_log  # imports torch

    try:
        replayed = replay_log(log, options.system, steps=None, quick=False, to_stderr=True)
    except BadInput as error:  # a failure, or a log could escape the test by naming a model that nobody has
        message = redact(f"It could not be replayed. {error}", [])
        return CheckResult(log.path, [Finding("replay", message)], "replay")
    assert replayed
    return replace(replayed.result, test="replay", summary=f"{replayed.run_steps} steps confirmed")
