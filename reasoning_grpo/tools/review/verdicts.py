"""Run every test of a submission."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, skipped
from reasoning_grpo.tools.review.audit.power import check_power, joules_to_target
from reasoning_grpo.tools.review.audit.regrading import audit_verifier
from reasoning_grpo.tools.review.audit.run_audit import audit_run, require_importable
from reasoning_grpo.tools.review.audit.work import check_work
from reasoning_grpo.tools.review.confirmation import NO_RECORDS, Options, confirm_runs
from reasoning_grpo.tools.review.packages.completeness import layout_findings, submission_roots
from reasoning_grpo.tools.review.packages.implementation import check_source
from reasoning_grpo.tools.review.packages.manifest import check_manifest
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, find_run_sets
from reasoning_grpo.tools.review.scoring.references import References
from reasoning_grpo.tools.review.scoring.set_score import Score, score_runs
from reasoning_grpo.verifier.grading import Verifier


@dataclass(frozen=True)
class Verdict:
    """The review of one result: a system's runs of one benchmark."""

    score: Score
    tests: list[CheckResult]  # with its part of those of the whole package

    @property
    def passed(self) -> bool:
        return all(test.passed for test in self.tests)


@dataclass(frozen=True)
class Review:
    verdicts: list[Verdict]
    tests: list[CheckResult]  # each one once


def review_results(path: Path, options: Options) -> Iterator[CheckResult]:
    """Review a submission, an unpacked package or a run. Yield one result per test."""
    return (step for step in _review(path, options) if isinstance(step, CheckResult))


def review_path(path: Path, options: Options) -> Review:
    steps = list(_review(path, options))
    verdicts = [step for step in steps if isinstance(step, Verdict)]
    return Review(verdicts, [step for step in steps if isinstance(step, CheckResult)])


def audited_scores(paths: Sequence[Path], sets: Sequence[RunSet], references: References | None) -> list[Score]:
    """Score the sets that were found under `paths`. One with records must pass every test that needs no model."""
    options = Options(references=references, runs_the_model=False)
    with_records, shared = [runs for runs in sets if runs.has_records or runs.manifest], list[CheckResult]()
    for path in paths:
        parts = (replace(runs, logs=[log for log in runs.logs if log.path.is_relative_to(path)]) for runs in sets)
        if any(log.path.is_relative_to(path) for runs in with_records for log in runs.logs):
            shared += _files(path, [part for part in parts if part.logs], options)
    scores = [score_runs(runs, references) for runs in sets]
    with audit_verifier() as verifier:
        for runs, score in zip(sets, scores, strict=True):
            if any(runs is audited for audited in with_records):
                _settle(score, [*map(runs.own_part, shared), *_tests(runs, score, verifier, options)])
    return scores


def _review(path: Path, options: Options) -> Iterator[CheckResult | Verdict]:
    """Yield each test as soon as it is made, and each result's verdict after its tests."""
    require_importable(options.of_replay.reward, options.of_replay.environment)
    sets = find_run_sets([path])
    yield from (shared := list(_files(path, sets, options)))
    with audit_verifier() as verifier:
        for runs in sets:
            score, tests = score_runs(runs, options.references), _own_parts(runs, shared)
            checks = (replace(result, test="check") for result in score.checks)
            for test in chain(checks, _tests(runs, score, verifier, options)):
                tests.append(test)
                yield test
            _settle(score, tests)
            yield from (scored := list(_score(score, runs, runs.folder or path)))
            yield Verdict(score, tests + scored)


def _own_parts(runs: RunSet, shared: Sequence[CheckResult]) -> list[CheckResult]:
    """Return this set's part of the tests of the files, without the manifests of other packages."""
    root = runs.submission or (runs.manifest and runs.manifest.path)
    return [runs.own_part(test) for test in shared if test.test != "manifest" or test.path.resolve() == root]


def _tests(runs: RunSet, score: Score, verifier: Verifier, options: Options) -> Iterator[CheckResult]:
    """Test what lies behind the logs."""
    first = runs.logs[0]
    if runs.submission and first.is_ours and first.rules.pins_source:
        yield check_source(runs)
    if first.is_ours and (power := check_power(runs)):
        yield power
    yield from (audits := [_audit(log, verifier, options) for log in runs.logs])
    is_sound = all(test.passed for test in (*score.checks, *audits))
    if runs.submission and first.is_ours and first.rules.records_tokens and is_sound:
        yield check_work(score.runs)
    if options.runs_the_model:
        yield from confirm_runs(runs, score, audits, options)


def _settle(score: Score, tests: Sequence[CheckResult]) -> None:
    """Take the score from a set that failed a test, and give the energy to one that keeps it."""
    score.is_audited = any(test.test == "audit" and test.status != "skipped" for test in tests)
    if failed := [test for test in tests if test.test != "check" and not test.passed]:  # the score has the checks
        names = ", ".join(dict.fromkeys(test.test for test in failed))
        cause = failed[0].line(failed[0].failures[0])
        score.findings.append(Finding("review", f"It fails these tests of `review`: {names}. First, {cause}"))
    if score.minutes and score.is_audited:
        score.joules = joules_to_target(score.runs, score.scale)


def _files(path: Path, sets: Sequence[RunSet], options: Options) -> Iterator[CheckResult]:
    roots = submission_roots(path, sets)
    checked = {runs.manifest.path: runs.manifest for runs in sets if runs.manifest}
    for root in roots:
        as_given = path / root.relative_to(path.resolve()) if root.is_relative_to(path.resolve()) else root
        yield replace(checked.get(root) or check_manifest(root), path=as_given)
    if findings := list(layout_findings(path, sets, roots, options.for_package)):
        yield CheckResult(path, findings, "layout")


def _audit(log: Log, verifier: Verifier, options: Options) -> CheckResult:
    if is_official(log):
        return skipped("audit", log.path, NO_RECORDS)
    named = options.of_replay
    return replace(audit_run(log, verifier, named.reward, environment=named.environment), test="audit")


def _score(score: Score, runs: RunSet, subject: Path) -> Iterator[CheckResult]:
    if not runs.folder and len(runs.logs) < MIN_RUNS:
        reason = f"A score needs {MIN_RUNS} runs, and this is no submission."
        if plan := runs.logs[0].seed_plan:
            reason += f" The run is one of the {plan.runs} of a submission, which this verdict does not cover."
        yield skipped("score", subject, reason)
        return
    if failures := [finding for finding in score.verdict.failures if finding.rule == "rcp"]:
        yield CheckResult(subject, failures, "RCP test")
    elif score.convergence:
        yield CheckResult(subject, [], "RCP test", score.convergence.explanation)
    else:
        yield skipped("RCP test", subject, score.rcp_test.removeprefix("Skipped: "))
    low, high = score.interval or (0, 0)
    summary = f"{score.minutes:.2f} minutes, 95% interval {low:.2f} to {high:.2f}" if score.minutes else ""
    if score.joules:
        summary += f", {score.joules:,.1f} J"
    yield CheckResult(subject, score.findings, "score", summary or "none")
