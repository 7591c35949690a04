"""A set of runs' time to target, by MLPerf's rules, and its uncertainty."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import number
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.check import check_set
from reasoning_grpo.tools.review.mlperf_checker import is_official
from reasoning_grpo.tools.review.references import References, shipped_references
from reasoning_grpo.tools.review.run_rules import has_strict_rules
from reasoning_grpo.tools.review.run_sets import FEWEST_RUNS, RunSet, minutes_to_target, olympic_mean
from reasoning_grpo.tools.review.submission_rules import draw_findings, set_findings
from reasoning_grpo.tools.review.uncertainty import interval_factor, score_errors

if TYPE_CHECKING:  # scipy is slow to import
    from reasoning_grpo.tools.review.convergence import Convergence


@dataclass
class Score:
    runs: RunSet
    checks: list[CheckResult]
    mean_minutes: float | None = None
    scale: float = 1.0
    rcp_test: str = "Not made: the runs have no mean time."
    convergence: "Convergence | None" = None
    findings: list[Finding] = field(default_factory=list)
    reference_mean: float | None = None  # in samples
    reference_samples: list[float] = field(default_factory=list)  # at the nearest batch size

    @property
    def verdict(self) -> CheckResult:
        return CheckResult(self.runs.folder or Path("runs"), self.findings)

    @property
    def minutes(self) -> float | None:
        """A set that fails has no score."""
        return self.mean_minutes * self.scale if self.mean_minutes and self.verdict.passed else None

    @property
    def interval(self) -> tuple[float, float] | None:
        if not self.minutes:
            return None
        factor = interval_factor(self.errors())
        return self.minutes / factor, self.minutes * factor

    def errors(self) -> np.ndarray:
        """A run that missed the target counts with the time that it ran, or as the slowest."""
        logs = self.runs.scored
        if self.reference_mean and (paces := self.paces()):
            samples = [log.curve()[-1].samples for log in logs]
            minutes = [pace * count for pace, count in zip(paces, samples, strict=True)]
            return score_errors(minutes, samples, self.reference_samples, self.reference_mean)
        slowest = max((log.seconds or 0) / 60 for log in logs)
        return score_errors([min(minutes_to_target(log), slowest) for log in logs])

    def paces(self) -> list[float]:
        """Each run's minutes for a sample. None of them, if one run has no such figure."""
        logs = self.runs.scored
        if not all(log.is_ours and log.seconds and log.curve() and not log.first("resumed_from_step") for log in logs):
            return []
        return [(log.seconds or 0) / 60 / log.curve()[-1].samples for log in logs]

    @property
    def luck_free_minutes(self) -> float | None:
        """The time that these runs took for a sample, times the samples that the reference needs."""
        if not (self.minutes and self.reference_mean):
            return None
        timed = [log for log in self.runs.scored if minutes_to_target(log) < math.inf]
        return self.reference_mean * fmean(minutes_to_target(log) / log.curve()[-1].samples for log in timed)


def score_runs(runs: RunSet, references: References | None = None) -> Score:
    score = Score(runs, check_set(runs, scoring=True))
    logs, findings = runs.scored, score.findings
    if broken := sorted({finding.rule for check in score.checks for finding in check.findings if finding.is_failure}):
        findings.append(Finding("rules", f"The logs fail today's rules: {', '.join(broken)}. `check` gives details."))
    if not runs.submission:  # whose check has covered these
        findings += set_findings(runs.logs)
        if loose := next(draw_findings(runs.logs), None):
            message = "These are not all the runs of one draw of seeds, so they may be picked and are no submission."
            findings.append(replace(loose, message=message, status="warning"))
    notable = (one for check in score.checks for one in check.findings if one.rule in ("earlier-rules", "interrupted"))
    findings += dict.fromkeys(one for one in notable if not one.is_failure)
    if any(log.value("target_provisional") for log in logs):
        findings.append(
            Finding("provisional", "The target is provisional: no reference runs back it.", status="warning")
        )

    minutes = list(map(minutes_to_target, logs))
    if len(logs) < FEWEST_RUNS:
        findings.append(Finding("runs", f"A score needs {FEWEST_RUNS} runs; there are {len(logs)}."))
    elif math.isinf(olympic_mean(minutes)):
        findings.append(Finding("runs", f"{minutes.count(math.inf)} runs have no time to target; only one may miss."))
    else:
        score.mean_minutes = olympic_mean(minutes)
        if is_official(logs[0]):
            _test_official(score, references)
        elif references := references or shipped_references(logs[0]):
            _test_convergence(score, references)
        else:
            score.rcp_test = "Not made: these runs have no reference convergence points."
    return score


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
        score.rcp_test = "Not made: a run that claims success has no evaluation."
        return
    from reasoning_grpo.tools.review.convergence import judge_convergence

    samples = [log.curve()[-1].samples if log.succeeded else math.inf for log in logs]
    result = judge_convergence(references, batch_size, samples, len(logs) if has_strict_rules(logs[0]) else FEWEST_RUNS)
    _record(score, result)
    nearest = min(references.points, key=lambda point: abs(point.global_batch_size - batch_size))
    if result.reference_mean:  # between two batch sizes, the nearest one's runs give only the spread
        scale = result.reference_mean / olympic_mean(nearest.samples_to_converge)
        score.reference_mean = result.reference_mean
        score.reference_samples = [scale * count for count in nearest.samples_to_converge]
    if references.rules_version != logs[0].rules_version:
        message = f"The references were made under rules version {references.rules_version}, with the same recipe."
        score.findings.append(Finding("rcp", message, status="warning"))
    if shortcomings := references.shortcomings():
        score.findings.append(Finding("rcp", f"The references are few: {'; '.join(shortcomings)}.", status="warning"))


def _test_official(score: Score, references: References | None) -> None:
    from reasoning_grpo.tools.review.official import official_convergence, published_scale, runs_required

    logs = score.runs.logs
    if len(logs) < (required := runs_required(logs[0].benchmark)):
        score.findings.append(Finding("runs", f"MLPerf asks for {required} runs of this; there are {len(logs)}."))
    elif references and references.mismatches(logs[0]):
        score.findings.append(Finding("rcp", "The references are for another benchmark."))
    elif logs[0].value("submission_division") != "closed" and not references:
        score.rcp_test = "Not made: the open division has none."
    elif isinstance(result := official_convergence(logs, references), str):
        score.rcp_test = f"Not made: {result}."
    else:
        _record(score, result)
    score.scale = published_scale(score.runs.folder) or score.scale


def _record(score: Score, result: "Convergence") -> None:
    score.scale, score.rcp_test = result.scale, f"{'Passed' if result.passed else 'Failed'}. {result.explanation}"
    score.convergence = result
    if not result.passed:
        score.findings.append(Finding("rcp", result.explanation))
