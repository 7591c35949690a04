"""Build reference convergence points from finished runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reasoning_grpo.config import changed
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.files import write_whole
from reasoning_grpo.output.log import Evaluation, Log, logged_config
from reasoning_grpo.tools.calibrate.targets import samples_to_target
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.packages.privacy import masked
from reasoning_grpo.tools.review.rules.check import check_log
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official
from reasoning_grpo.tools.review.rules.submission_rules import HYPERPARAMETERS, IDENTITY, differences, seed_findings
from reasoning_grpo.tools.review.run_sets import RunSet
from reasoning_grpo.tools.review.scoring.references import (
    FIXED_KEYS,
    FORMAT_VERSION,
    EarlierDefinition,
    Point,
    References,
)


@dataclass(frozen=True)
class RcpResult:
    references: References | None  # None if the runs are unfit
    check: CheckResult  # its path is that of the RCP file
    curves: Path


def write_references(
    sets: Sequence[RunSet],
    output: Path,
    target: float | None,
    first_samples: int = 0,
    replaced: Sequence[EarlierDefinition] = (),
) -> RcpResult:
    """Write the page of the runs' curves, and the RCP file if the runs are fit for one."""
    from reasoning_grpo.tools.report.page import write_report  # slow to import

    references, findings = build_references([log for runs in sets for log in runs.logs], target, first_samples)
    curves = output.with_suffix(".html")
    write_report(sets, curves, references, target)
    if references:
        references.earlier_definitions = list(replaced)
        write_whole(output, references.model_dump_json(indent=1) + "\n")
    return RcpResult(references, CheckResult(output, findings), curves)


def build_references(
    logs: Sequence[Log], target: float | None, first_samples: int = 0
) -> tuple[References | None, list[Finding]]:
    """Count each run's samples up to its first scheduled evaluation, from `first_samples` on, that reaches `target`."""
    if findings := list(_unusable(logs)):
        return None, findings
    by_batch: dict[int, list[Log]] = {}
    for log in logs:
        by_batch.setdefault(log.value("global_batch_size"), []).append(log)
    findings += differences(logs, [*(KEYS[name].log_name for name in FIXED_KEYS), "rules_version", *IDENTITY])

    points = []
    for batch_size, runs in sorted(by_batch.items()):
        findings += [*seed_findings(runs), *differences(runs, HYPERPARAMETERS)]
        config = logged_config(runs[0])
        first = max(first_samples, config.eval.first_samples)
        if not (goal := target or config.eval.target):
            return None, [Finding("target", "These runs had a fixed budget and no target. Give one with --target.")]
        config = changed(config, {"seed": None, "eval.target": goal, "eval.first_samples": first})
        samples = []
        for log in runs:
            if (needed := samples_to_target(scheduled_curve(log), goal, first)) < math.inf:
                samples.append(int(needed))
            else:
                message = f"This run never reached {goal:g}, and every seed must. Try a lower --target."
                findings.append(Finding("target", message, file=log.path))
        if len(runs) < 3:
            findings.append(Finding("runs", f"Batch {batch_size} has {len(runs)} runs; a mean needs at least 3."))
        elif not findings:
            seeds = [log.value("seed") for log in runs]
            values = {name: masked(name, value) for name, value in config.values().items()}
            points.append(Point(global_batch_size=batch_size, samples_to_converge=samples, seeds=seeds, config=values))
    if findings:
        return None, list(dict.fromkeys(findings))
    identity = {key: logs[0].value(key) for key in IDENTITY}
    references = References(
        format_version=FORMAT_VERSION,
        benchmark=logs[0].benchmark,
        rules_version=logs[0].rules.version,
        identity=identity,
        points=points,
    )
    return references, [
        Finding("runs", f"Too few for MLPerf: {text}.", status="warning") for text in references.shortcomings()
    ]


def scheduled_curve(log: Log) -> list[Evaluation]:
    """Return the evaluations without the extra one at max_steps, which a longer run would not have."""
    config = logged_config(log)
    return [
        point for point in log.curve() if config.evaluation_scheduled(int(point.samples // config.samples_per_step))
    ]


def _unusable(logs: Sequence[Log]) -> Iterator[Finding]:
    for log in logs:
        if is_official(log):
            yield Finding("format", "This is an official benchmark's log, whose RCPs MLCommons keeps.", file=log.path)
        elif log.first("resumed_from_step"):
            yield Finding("resumed", "A resumed run's log lacks the start of its curve.", file=log.path)
        else:
            failures = (finding for finding in check_log(log).failures if finding.rule != "missed")
            yield from (replace(failure, file=log.path) for failure in failures)
