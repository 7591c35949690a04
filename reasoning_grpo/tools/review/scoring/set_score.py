"""Score a set of runs by MLPerf's rules: the olympic mean of their times to target, after the RCP test."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import Evaluation, number
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.rules.check import check_set
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official
from reasoning_grpo.tools.review.rules.submission_rules import seed_plan_findings, set_findings
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, SCALING_FILE, RunSet, minutes_to_target, olympic_mean
from reasoning_grpo.tools.review.scoring.recalibration import NotRetimable, may_miss_the_target, retimed
from reasoning_grpo.tools.review.scoring.references import References, shipped_references
from reasoning_grpo.tools.review.scoring.uncertainty import confidence_interval

if TYPE_CHECKING:  # scipy is slow to import
    from reasoning_grpo.tools.review.scoring.convergence import Convergence


@dataclass
class Score:
    runs: RunSet  # as they count: cut short at the new target, if their benchmark was calibrated since
    checks: list[CheckResult]
    mean_minutes: float | None = None
    scale: float = 1.0
    rcp_test: str = "Skipped: the runs have no mean time."
    convergence: "Convergence | None" = None
    findings: list[Finding] = field(default_factory=list)
    reference_mean: float | None = None  # in samples
    is_audited: bool = False
    unranked_because: str = ""  # why a valid set is listed apart
    joules: float | None = None  # to the target, scaled like the time

    @property
    def verdict(self) -> CheckResult:
        return CheckResult(self.runs.folder or Path("runs"), self.findings)

    @property
    def minutes(self) -> float | None:
        """Return the score, or None for a set that fails."""
        return self.mean_minutes * self.scale if self.mean_minutes and self.verdict.passed else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.minutes is None else confidence_interval(self.run_minutes, around=self.minutes)

    @property
    def run_minutes(self) -> list[float]:
        """Return the scored runs' times, scaled like the score. A run without one counts as the longest run."""
        logs = self.runs.scored
        longest = max((log.seconds or 0) / 60 for log in logs)
        return [self.scale * min(minutes_to_target(log), longest) for log in logs]

    @property
    def first_evaluation(self) -> Evaluation | None:
        """Return the olympic mean of the times to the first evaluation, with the mean accuracy. It is no score."""
        points = [point for log in self.runs.scored if (point := log.first_evaluation())]
        if len(points) < max(MIN_RUNS, len(self.runs.scored)):
            return None
        minutes = olympic_mean([point.minutes for point in points])
        return Evaluation(points[0].samples, minutes, fmean(point.accuracy for point in points))

    @property
    def luck_free_minutes(self) -> float | None:
        """Return these runs' mean time per sample, multiplied by the samples that the reference needs."""
        if not (self.minutes and self.reference_mean):
            return None
        timed = [log for log in self.runs.scored if minutes_to_target(log) < math.inf]
        return self.reference_mean * fmean(minutes_to_target(log) / log.curve()[-1].samples for log in timed)


def score_runs(runs: RunSet, references: References | None = None) -> Score:
    score = Score(runs, check_set(runs, scoring=True))
    findings = score.findings
    if broken := sorted({finding.rule for check in score.checks for finding in check.findings if finding.is_failure}):
        findings.append(Finding("rules", f"The logs fail these rules: {', '.join(broken)}. `check` gives details."))
    if runs.manifest and not runs.own_part(runs.manifest).passed:
        findings.append(Finding("manifest", "The package's files differ from its manifest. `check` gives details."))
    if not runs.submission:  # for a submission, check_set has covered these
        findings += set_findings(runs.logs)
        if loose := next(seed_plan_findings(runs.logs), None):
            message = "These are not all the runs of one seed plan, so they may be cherry-picked and are no submission."
            findings.append(replace(loose, message=message, status="warning"))
    warnings = (finding for check in score.checks for finding in check.findings if not finding.is_failure)
    findings += dict.fromkeys(warning for warning in warnings if warning.rule in ("earlier-rules", "interrupted"))
    _follow_calibration(score)
    logs = score.runs.scored
    if any(log.value("target_provisional") and not log.has_fixed_budget for log in logs):
        findings.append(
            Finding("provisional", "The target is provisional: no reference runs back it.", status="warning")
        )

    minutes = list(map(minutes_to_target, logs))
    if all(log.has_fixed_budget and log.ended_as_planned for log in logs):
        score.unranked_because = "The runs had a fixed budget, so they have no time to target."
    elif len(logs) < MIN_RUNS:
        findings.append(Finding("runs", f"A score needs {MIN_RUNS} runs; there are {len(logs)}."))
    elif math.isinf(olympic_mean(minutes)) and may_miss_the_target(runs):
        reason = f"{minutes.count(math.inf)} of {len(logs)} runs did not reach the provisional target."
        score.unranked_because = f"{reason} {score.unranked_because}".strip()
    elif math.isinf(olympic_mean(minutes)):
        findings.append(Finding("runs", f"{minutes.count(math.inf)} runs have no time to target; only one may miss."))
    else:
        score.mean_minutes = olympic_mean(minutes)
        if is_official(logs[0]):
            _test_official(score, references)
        elif score.unranked_because:
            score.rcp_test = "Skipped: the references are for the new target."
        elif references := references or shipped_references(logs[0]):
            _test_convergence(score, references)
        else:
            score.rcp_test = "Skipped: these runs have no reference convergence points."
        if logs[0].is_ours:
            _apply_scaling_file(score)
    if score.unranked_because:
        findings.append(Finding("unranked", score.unranked_because, status="warning"))
    return score


def _follow_calibration(score: Score) -> None:
    """Time the runs against today's target, if their benchmark was calibrated after they ran."""
    original = score.runs
    try:
        score.runs = retimed(original)
    except NotRetimable as reason:
        score.unranked_because = f"The benchmark was calibrated after these runs, and {reason}."
    if score.runs is not original:
        old, new = (runs.logs[0].value("target_accuracy") for runs in (original, score.runs))
        message = f"The runs had the target {old}, and are scored against today's {new} from their logged evaluations."
        score.findings.append(Finding("rescored", message, status="warning"))


def _apply_scaling_file(score: Score) -> None:
    """Apply a scaling.json, as MLPerf does. It can add to the RCP test's factor, and never take from it."""
    if not (score.runs.folder and (path := score.runs.folder / SCALING_FILE).exists()):
        return
    from reasoning_grpo.tools.review.scoring.convergence import published_scale

    try:
        factor = published_scale(score.runs.folder) or 0
    except BadInput:
        factor = 0
    if factor < 1:
        score.findings.append(Finding("scaling", "It must hold a scaling_factor of 1 or more.", file=path))
    elif factor < score.scale:
        message = f"It gives {factor:g}, but the RCP test's factor of {score.scale:g} applies."
        score.findings.append(Finding("scaling", message, status="warning", file=path))
    score.scale = max(score.scale, factor)


def _test_convergence(score: Score, references: References) -> None:
    logs = score.runs.scored
    try:
        mismatches = references.mismatches(logs[0])
    except BadInput:
        mismatches = ["config"]
    batch_size = number(logs[0].value("global_batch_size"))
    if mismatches or not batch_size:
        differing = ", ".join(mismatches) or "global_batch_size"
        score.findings.append(Finding("rcp", f"The references are for another recipe. It differs in: {differing}."))
        return
    if not all(log.curve() for log in logs if log.succeeded):
        score.rcp_test = "Skipped: a run that claims success has no evaluation."
        return
    from reasoning_grpo.tools.review.scoring.convergence import judge_convergence

    samples = [log.curve()[-1].samples if log.succeeded else math.inf for log in logs]
    result = judge_convergence(
        references, batch_size, samples, len(logs) if logs[0].rules.rcp_counts_runs else MIN_RUNS
    )
    first = score.first_evaluation
    if first and result.passed and first.samples >= result.fewest_samples:
        caveat = f"No run can stop before {first.samples:.0f} samples, so this test cannot fail here."
        result = replace(result, explanation=f"{result.explanation} {caveat}")
    _record(score, result)
    score.reference_mean = result.reference_mean
    if not logs[0].rules.shares_references(references.rules):
        message = f"The references were made under rules version {references.rules_version}, with the same recipe."
        score.findings.append(Finding("rcp", message, status="warning"))
    if shortcomings := references.shortcomings():
        score.findings.append(
            Finding("rcp", f"There are too few reference runs: {'; '.join(shortcomings)}.", status="warning")
        )


def _test_official(score: Score, references: References | None) -> None:
    from reasoning_grpo.tools.review.scoring.convergence import official_convergence, published_scale, runs_required

    logs = score.runs.logs
    if len(logs) < (required := runs_required(logs[0].benchmark)):
        score.findings.append(Finding("runs", f"MLPerf asks for {required} runs of this; there are {len(logs)}."))
    elif references and references.mismatches(logs[0]):
        score.findings.append(Finding("rcp", "The references are for another benchmark."))
    elif logs[0].value("submission_division") != "closed" and not references:
        score.rcp_test = "Skipped: the open division has none."
    elif isinstance(result := official_convergence(logs, references), str):
        score.rcp_test = f"Skipped: {result}."
    else:
        _record(score, result)
    score.scale = published_scale(score.runs.folder) or score.scale


def _record(score: Score, result: "Convergence") -> None:
    score.scale, score.rcp_test = result.scale, f"{'Passed' if result.passed else 'Failed'}. {result.explanation}"
    score.convergence = result
    if not result.passed:
        score.findings.append(Finding("rcp", result.explanation))
