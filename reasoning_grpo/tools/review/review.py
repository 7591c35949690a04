"""`review`: every test of a submission, and one verdict."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, printable, worst
from reasoning_grpo.tools.review import manifest
from reasoning_grpo.tools.review.audit import audit_run
from reasoning_grpo.tools.review.manifest import submitted_files
from reasoning_grpo.tools.review.mlperf_checker import is_official
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.regrading import AUDIT_SECONDS
from reasoning_grpo.tools.review.run_sets import FEWEST_RUNS, RunSet, find_run_sets
from reasoning_grpo.tools.review.score import Score, score_runs
from reasoning_grpo.tools.tables import table_text
from reasoning_grpo.verifier.grading import Verifier
from reasoning_grpo.verifier.rewards import import_reward

NO_RECORDS = "MLPerf's own logs come without records."


@dataclass(frozen=True)
class Options:
    replay: bool = False
    system: Sequence[str] = ()  # the overrides to replay with
    reward: str | None = None
    references: References | None = None


def review(path: Path, options: Options, as_json: bool) -> int:
    results = review_results(path, options)
    passed = all(result.passed for result in results)
    print(json.dumps({"passed": passed, "tests": list(map(_fields, results))}) if as_json else describe(results))
    return 0 if passed else 1


def review_results(path: Path, options: Options) -> list[CheckResult]:
    if options.reward:
        import_reward(options.reward)
    sets, results = find_run_sets([path]), []
    for root in dict.fromkeys(runs.submission for runs in sets if runs.submission):
        if (root / manifest.NAME).is_file():
            results.append(CheckResult(root, list(manifest.manifest_findings(root, submitted_files(root))), "manifest"))
    with Verifier(seconds=AUDIT_SECONDS) as verifier:
        for runs in sets:
            score = score_runs(runs, options.references)
            results += [replace(result, test="check") for result in score.checks]
            results += [_audit(log, verifier, options.reward) for log in runs.logs]
            results += _score(score, runs, runs.folder or path)
            results += [_replay(log, options) for log in runs.logs]
    return results


def _fields(result: CheckResult) -> dict[str, Any]:
    status, detail, findings = "passed", result.summary, result.lines()
    if result.failures:
        status, detail = "failed", result.line(result.failures[0])
    elif result.findings and worst(result.findings).status == "skipped":
        status, detail, findings = "skipped", worst(result.findings).message, []
    return {"test": result.test, "subject": str(result.path), "status": status, "detail": detail, "findings": findings}


def describe(results: Sequence[CheckResult]) -> str:
    """Give one row per test, and the verdict. A finding that many runs share is shown once."""
    tests, rows, shown = list(map(_fields, results)), [], set[str]()
    for test in tests:
        detail = f": {test['detail']}" if test["detail"] else ""
        rows.append([test["status"], test["test"], printable(test["subject"] + detail)])
        for finding in test["findings"]:
            if finding != test["detail"] and (text := finding.partition(": ")[2]) not in shown:
                rows.append(["", "", finding])
                shown.add(text)
    counts = Counter(test["status"] for test in tests)
    verdict = "FAILED" if counts["failed"] else "PASSED"
    totals = f"{counts['passed']} tests passed, {counts['failed']} failed, {counts['skipped']} skipped"
    return f"{table_text(rows)}\n\nReview: {verdict}. {totals}."


def _skipped(test: str, path: Path, reason: str) -> CheckResult:
    return CheckResult(path, [Finding(test, reason, status="skipped")], test)


def _audit(log: Log, verifier: Verifier, reward: str | None) -> CheckResult:
    if is_official(log):
        return _skipped("audit", log.path, NO_RECORDS)
    return replace(audit_run(log, verifier, reward), test="audit")


def _score(score: Score, runs: RunSet, subject: Path) -> Iterator[CheckResult]:
    if not runs.folder and len(runs.logs) < FEWEST_RUNS:
        yield _skipped("score", subject, f"A score needs {FEWEST_RUNS} runs, and this is no submission.")
        return
    if failures := [finding for finding in score.findings if finding.rule == "rcp" and finding.is_failure]:
        yield CheckResult(subject, failures, "RCP test")
    elif score.convergence:
        yield CheckResult(subject, [], "RCP test", score.convergence.explanation)
    else:
        yield _skipped("RCP test", subject, score.rcp_test.removeprefix("Not made: "))
    low, high = score.interval or (0, 0)
    summary = f"{score.minutes:.2f} minutes, 95% interval {low:.2f} to {high:.2f}" if score.minutes else ""
    yield CheckResult(subject, score.findings, "score", summary)


def _replay(log: Log, options: Options) -> CheckResult:
    if is_official(log):
        return _skipped("replay", log.path, NO_RECORDS)
    if log.is_ours and log.rules_version == 1:
        return _skipped("replay", log.path, "Runs under rules version 1 recorded no token ids.")
    if not options.replay:
        return _skipped("replay", log.path, "Add --replay to confirm that the model wrote the records.")
    from reasoning_grpo.tools.review.replay.run import replay_log  # imports torch

    try:
        replayed = replay_log(log, options.system, steps=None, quick=False, to_stderr=True)
    except BadInput as error:  # or a log could escape the test by naming a model that nobody has
        return CheckResult(log.path, [Finding("replay", f"It could not be replayed. {error}")], "replay")
    assert replayed
    return replace(replayed.result, test="replay", summary=f"{replayed.run_steps} steps confirmed")
