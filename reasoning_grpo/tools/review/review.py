"""Run every test of a submission."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from reasoning_grpo.config.secrets import redact
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import defining_files
from reasoning_grpo.models.pins import model_sha256
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import CheckResult, Finding, skipped
from reasoning_grpo.tools.progress import QUIET_SECONDS
from reasoning_grpo.tools.review.audit.power import check_power, joules_to_target
from reasoning_grpo.tools.review.audit.regrading import audit_verifier
from reasoning_grpo.tools.review.audit.run_audit import audit_run
from reasoning_grpo.tools.review.duration import audit_seconds, in_words, replay_seconds
from reasoning_grpo.tools.review.packages.implementation import check_source
from reasoning_grpo.tools.review.packages.layout import layout_findings, submission_roots
from reasoning_grpo.tools.review.packages.manifest import check_manifest
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, find_run_sets, records_of
from reasoning_grpo.tools.review.scoring.references import References
from reasoning_grpo.tools.review.scoring.score import Score, score_runs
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
    for_package: bool = False  # the submission is about to be handed in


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
    options = Options(references=references, confirms_weights=False)
    with_records, shared = [runs for runs in sets if runs.has_records or runs.manifest], list[CheckResult]()
    for path in paths:
        parts = (replace(runs, logs=[log for log in runs.logs if log.path.is_relative_to(path)]) for runs in sets)
        if any(log.path.is_relative_to(path) for runs in with_records for log in runs.logs):
            shared += _files(path, [part for part in parts if part.logs], options)
    if audit_seconds(logs := [log for runs in with_records for log in runs.logs if log.is_ours]) > QUIET_SECONDS:
        _announce(logs, options)
    scores = [score_runs(runs, references) for runs in sets]
    with audit_verifier() as verifier:
        for runs, score in zip(sets, scores, strict=True):
            if any(runs is audited for audited in with_records):
                _settle(score, [*map(runs.own_part, shared), *_tests(runs, verifier, options)])
    return scores


def _review(path: Path, options: Options) -> Iterator[CheckResult | Verdict]:
    """Yield each test as soon as it is made, and each result's verdict after its tests."""
    if options.reward:
        import_reward(options.reward)
    sets = find_run_sets([path])
    _announce([log for runs in sets for log in runs.logs if log.is_ours], options)
    yield from (shared := list(_files(path, sets, options)))
    with audit_verifier() as verifier:
        for runs in sets:
            score, tests = score_runs(runs, options.references), _own_parts(runs, shared)
            checks = (replace(result, test="check") for result in score.checks)
            for test in chain(checks, _tests(runs, verifier, options)):
                tests.append(test)
                yield test
            _settle(score, tests)
            yield from (scored := list(_score(score, runs, runs.folder or path)))
            yield Verdict(score, tests + scored)


def _own_parts(runs: RunSet, shared: Sequence[CheckResult]) -> list[CheckResult]:
    """Return this set's part of the tests of the files, without the manifests of other packages."""
    root = runs.submission or (runs.manifest and runs.manifest.path)
    return [runs.own_part(test) for test in shared if test.test != "manifest" or test.path.resolve() == root]


def _tests(runs: RunSet, verifier: Verifier, options: Options) -> Iterator[CheckResult]:
    """Test what lies behind the logs."""
    first = runs.logs[0]
    if runs.submission and first.is_ours and first.rules.pins_source:
        yield check_source(runs)
    if first.is_ours and (power := check_power(runs)):
        yield power
    yield from (audits := [_audit(log, verifier, options.reward) for log in runs.logs])
    for log, audit in zip(runs.logs, audits, strict=True):
        if log.rules.keeps_passing_weights and log.seed_draw and log.succeeded:
            yield _passing_weights(log, audit, options)
    yield from map(partial(_replay, options=options), runs.logs, audits)


def _settle(score: Score, tests: Sequence[CheckResult]) -> None:
    """Take the score from a set that failed a test, and give the energy to one that keeps it."""
    score.is_audited = any(test.test == "audit" and test.status != "skipped" for test in tests)
    if failed := [test for test in tests if test.test != "check" and not test.passed]:  # the score has the checks
        names = ", ".join(dict.fromkeys(test.test for test in failed))
        cause = failed[0].line(failed[0].failures[0])
        score.findings.append(Finding("review", f"It fails these tests of `review`: {names}. First, {cause}"))
    if score.minutes and score.is_audited:
        score.joules = joules_to_target(score.runs, score.scale)


def _announce(logs: Sequence[Log], options: Options) -> None:
    estimate = f"Estimate: about {in_words(audit_seconds(logs))} to audit {len(logs)} runs"
    if options.replay:
        estimate += f", and {in_words(replay_seconds(logs, options.steps))} to replay them on a system like theirs"
    print(f"{estimate}.", file=sys.stderr, flush=True)


def _files(path: Path, sets: Sequence[RunSet], options: Options) -> Iterator[CheckResult]:
    roots = submission_roots(path, sets)
    checked = {runs.manifest.path: runs.manifest for runs in sets if runs.manifest}
    for root in roots:
        as_given = path / root.relative_to(path.resolve()) if root.is_relative_to(path.resolve()) else root
        yield replace(checked.get(root) or check_manifest(root), path=as_given)
    if findings := list(layout_findings(path, sets, roots, options.for_package)):
        yield CheckResult(path, findings, "layout")


def _audit(log: Log, verifier: Verifier, reward: str | None) -> CheckResult:
    if is_official(log):
        return skipped("audit", log.path, NO_RECORDS)
    return replace(audit_run(log, verifier, reward), test="audit")


def _score(score: Score, runs: RunSet, subject: Path) -> Iterator[CheckResult]:
    if not runs.folder and len(runs.logs) < MIN_RUNS:
        reason = f"A score needs {MIN_RUNS} runs, and this is no submission."
        if draw := runs.logs[0].seed_draw:
            reason += f" The run is one of the {draw.runs} of a submission, which this verdict does not cover."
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


def _passing_weights(log: Log, audit: CheckResult, options: Options) -> CheckResult:
    own, logged = records_of(log).passing_weights, log.value("passing_weights_sha256")
    if not logged:
        return skipped("weights", log.path, "The run logged no hash of its passing weights.")
    if not (options.confirms_weights and (own.exists() or options.weights)):
        return skipped("weights", log.path, "Give the passing weights with --weights to confirm the last evaluation.")
    from reasoning_grpo.tools.review.replay.weights import confirm_passing_evaluation  # imports torch

    given = [options.weights, *sorted(options.weights.rglob(own.name))] if options.weights else []
    if not (weights := next((folder for folder in (own, *given) if _sha256(folder) == logged), None)):
        if not own.exists():
            return skipped("weights", log.path, f"No model in {options.weights} has the logged hash.")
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
        return skipped("replay", log.path, NO_RECORDS)
    if log.is_ours and not log.rules.records_tokens:
        return skipped("replay", log.path, f"Runs under rules version {log.rules.version} recorded no token ids.")
    if not options.replay:
        return skipped("replay", log.path, "Add --replay to confirm that the model wrote the records.")
    from reasoning_grpo.tools.review.replay.run import Extent, replay_log  # imports torch

    try:
        replayed = replay_log(log, options.system, Extent(options.steps), to_stderr=True, audit=audit)
    except BadInput as error:  # a failure, or a log could escape the test by naming a model that nobody has
        message = redact(f"It could not be replayed. {error}", [])
        return CheckResult(log.path, [Finding("replay", message)], "replay")
    assert replayed
    summary = f"confirmed {replayed.summary}; draws tested by {replayed.outcome.evidence}"
    counts = {"confirmed": replayed.confirmed_steps, "undecided": replayed.undecided_steps, "steps": replayed.run_steps}
    return replace(replayed.result, test="replay", summary=summary, counts=counts, evidence=replayed.outcome.evidence)
