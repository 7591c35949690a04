"""`review`: every test of a submission, and one verdict."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, printable
from reasoning_grpo.tools.review import manifest
from reasoning_grpo.tools.review.audit import audit_run
from reasoning_grpo.tools.review.manifest import submitted_files
from reasoning_grpo.tools.review.mlperf_checker import is_official
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.regrading import AUDIT_SECONDS
from reasoning_grpo.tools.review.run_sets import FEWEST_RUNS, RunSet, find_run_sets
from reasoning_grpo.tools.review.score import Score, score_runs
from reasoning_grpo.verifier.grading import Verifier
from reasoning_grpo.verifier.rewards import import_reward

NO_RECORDS = "MLPerf's own logs come without records."


@dataclass(frozen=True)
class Options:
    replay: bool = False
    system: Sequence[str] = ()  # the overrides to replay with
    reward: str | None = None
    references: References | None = None


@dataclass(frozen=True)
class Row:
    test: str
    subject: str
    status: Literal["passed", "failed", "not made"]
    detail: str = ""  # the result, the first cause, or why the test was not made
    findings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, test: str, result: CheckResult, detail: str = "") -> "Row":
        causes = CheckResult(result.path, [one for one in result.findings if one.is_failure]).lines()
        status: Literal["passed", "failed"] = "failed" if causes else "passed"
        return cls(test, str(result.path), status, causes[0] if causes else detail, result.lines())


def review(path: Path, options: Options, as_json: bool) -> int:
    rows = review_rows(path, options)
    passed = all(row.status != "failed" for row in rows)
    print(json.dumps({"passed": passed, "tests": list(map(asdict, rows))}) if as_json else describe(rows))
    return 0 if passed else 1


def review_rows(path: Path, options: Options) -> list[Row]:
    if options.reward:
        import_reward(options.reward)
    sets, rows = find_run_sets([path]), []
    for root in dict.fromkeys(runs.submission for runs in sets if runs.submission):
        if (root / manifest.NAME).is_file():
            findings = list(manifest.manifest_findings(root, submitted_files(root)))
            rows.append(Row.of("manifest", CheckResult(root, findings)))
    with Verifier(seconds=AUDIT_SECONDS) as verifier:
        for runs in sets:
            score = score_runs(runs, options.references)
            rows += [Row.of("check", result) for result in score.checks]
            rows += [_audit(log, verifier, options.reward) for log in runs.logs]
            rows += _score(score, runs, str(runs.folder or path))
            rows += [_replay(log, options) for log in runs.logs]
    return rows


def describe(rows: Sequence[Row]) -> str:
    """A finding that many runs share is shown once."""
    lines, shown = [], set[str]()
    for row in rows:
        detail = f": {row.detail}" if row.detail else ""
        lines.append(printable(f"{row.status:8}  {row.test:8}  {row.subject}{detail}"))
        for finding in row.findings:
            if finding != row.detail and (text := finding.partition(": ")[2]) not in shown:
                lines.append(f"{'':20}{finding}")
                shown.add(text)
    passed, failed, left = (sum(row.status == status for row in rows) for status in ("passed", "failed", "not made"))
    verdict = (
        f"Review: {'FAILED' if failed else 'PASSED'}. {passed} tests passed, {failed} failed, {left} were not made."
    )
    return "\n".join([*lines, "", verdict])


def _audit(log: Log, verifier: Verifier, reward: str | None) -> Row:
    if is_official(log):
        return Row("audit", str(log.path), "not made", NO_RECORDS)
    return Row.of("audit", audit_run(log, verifier, reward))


def _score(score: Score, runs: RunSet, subject: str) -> Iterator[Row]:
    if not runs.folder and len(runs.logs) < FEWEST_RUNS:
        yield Row("score", subject, "not made", f"A score needs {FEWEST_RUNS} runs, and this is no submission.")
        return
    if causes := [one.message for one in score.findings if one.rule == "rcp" and one.is_failure]:
        yield Row("RCP test", subject, "failed", causes[0])
    elif score.convergence:
        yield Row("RCP test", subject, "passed", score.convergence.explanation)
    else:
        yield Row("RCP test", subject, "not made", score.rcp_test.removeprefix("Not made: "))
    low, high = score.interval or (0, 0)
    result = f"{score.minutes:.2f} minutes, 95% interval {low:.2f} to {high:.2f}" if score.minutes else ""
    yield Row.of("score", CheckResult(Path(subject), score.findings), result)


def _replay(log: Log, options: Options) -> Row:
    subject = str(log.path)
    if is_official(log):
        return Row("replay", subject, "not made", NO_RECORDS)
    if log.is_ours and log.rules_version == 1:
        return Row("replay", subject, "not made", "Runs under rules version 1 recorded no token ids.")
    if not options.replay:
        return Row("replay", subject, "not made", "Add --replay to confirm that the model wrote the records.")
    from reasoning_grpo.commands.replay import replay_log  # imports torch

    try:
        replayed = replay_log(log, options.system, steps=None, quick=False, to_stderr=True)
    except BadInput as error:  # or a log could escape the test by naming a model that nobody has
        return Row("replay", subject, "failed", f"It could not be replayed. {error}")
    assert replayed
    return Row.of("replay", replayed.result, f"{replayed.run_steps} steps confirmed")
