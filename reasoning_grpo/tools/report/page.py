"""Write the page about one run or several."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from matplotlib.colors import to_hex

from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.findings import CheckResult
from reasoning_grpo.tools.report.charts import Series, charts_of
from reasoning_grpo.tools.report.examples import Examples, pick_examples, same_problems
from reasoning_grpo.tools.report.phases import mean_phase_times
from reasoning_grpo.tools.report.rendering import is_our_page, render_all, write_page
from reasoning_grpo.tools.report.settings import devices_used, setting, software_used
from reasoning_grpo.tools.report.variants import Comparison, Variant, compare_variants, variants_of
from reasoning_grpo.tools.review.rules.check import check_set
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, failed_manifests, run_number
from reasoning_grpo.tools.review.scoring.ranking import ranked
from reasoning_grpo.tools.review.scoring.references import References, shipped_references
from reasoning_grpo.tools.review.scoring.set_score import Score, score_runs
from reasoning_grpo.tools.user_files import require_replaceable

CAUSES_SHOWN = 3


class Report(NamedTuple):
    passed: bool  # whether everything on the page passes its checks
    variants: list[Variant]
    comparison: Comparison | None


def write_report(
    sets: Sequence[RunSet],
    path: Path,
    references: References | None = None,
    target: float | None = None,
    audited: Sequence[Score] = (),
) -> Report:
    """Write the page. `audited` has the scores, if any."""
    require_replaceable(path, is_our_page)
    series: list[Series] = []
    scores, rows, labels = [], [], {}
    checks = failed_manifests(sets)
    variants = variants_of(sets)
    reviewed = {score.runs.logs[0].path: score for score in audited}
    for index, (runs, variant) in enumerate(zip(sets, variants, strict=True)):
        score = None
        if len(runs.logs) >= MIN_RUNS:
            score = reviewed.get(runs.logs[0].path) or score_runs(runs, references)
        results = score.checks if score else check_set(runs)
        checks += [*results, *([score.verdict] if score else [])]
        scores += [score] if score else []
        labels[id(score)] = variant.name
        for position, log in enumerate(runs.logs):
            colour = to_hex(f"C{index if len(sets) > 1 else position}")
            name = f"run {run_number(log, position)}"
            name = f"{variant.name}, {name}" if len(sets) > 1 else name
            series.append(Series(log, variant.name, colour, references or shipped_references(log), name))
            rows.append({"run": series[-1], "check": results[position], "curve": log.curve()})

    logs = [run.log for run in series]
    targets = [target] if target else sorted(set(filter(None, (number(log.value("target_accuracy")) for log in logs))))
    main_charts, other_charts = (render_all(charts, _subject(variants)) for charts in charts_of(series, targets))
    comparison = compare_variants(variants, scores)
    passed = all(result.passed for result in checks)
    write_page(
        "page.html",
        path,
        benchmarks=", ".join(dict.fromkeys(log.benchmark for log in logs)),
        kinds=list(dict.fromkeys(runs.name for runs in sets)),
        passed=passed,
        is_audited=len(scores) == len(sets) and all(score.is_audited for score in scores),
        causes=_causes(logs, checks)[:CAUSES_SHOWN],
        models=list(dict.fromkeys(str(setting(log, "model.name")) for log in logs if log.is_ours)),
        hardware=list(dict.fromkeys(map(_hardware, logs))),
        provisional=any(log.value("target_provisional") and not log.has_fixed_budget for log in logs),
        targets=targets,
        scores=[
            (score, standing.cells(), labels[id(score)])
            for score, standing in ranked(scores)
            if not score.runs.logs[0].has_fixed_budget
        ],
        variants=[(variant, to_hex(f"C{index}")) for index, variant in enumerate(variants)],
        comparison=comparison,
        phases={_phase_heading(variant): mean_phase_times(variant.logs) for variant in variants},
        rows=rows,
        checks=[result for result in checks if result.findings],
        main_charts=main_charts,
        other_charts=other_charts,
        all_examples=_examples(series, comparison),
    )
    return Report(passed, variants, comparison)


def _phase_heading(variant: Variant) -> str:
    return f"{variant.name}, mean of {len(variant.logs)} runs" if len(variant.logs) > 1 else variant.name


def _causes(logs: Sequence[Log], checks: Sequence[CheckResult]) -> list[str]:
    """Say why runs ended early, and then which rules they break."""
    stops = [stop for log in logs for stop in log.all("run_stop")]
    faults = [str(stop.metadata["reason"]) for stop in stops if "reason" in stop.metadata]
    return list(dict.fromkeys([*faults, *(finding.message for result in checks for finding in result.failures)]))


def _hardware(log: Log) -> str:
    if not log.value("device"):
        return str(log.value("submission_platform") or "not logged")
    return f"{devices_used(log)} in {log.value('lowest_numerical_precision_in_linear')}, {software_used(log)}"


def _examples(series: Sequence[Series], comparison: Comparison | None) -> list[tuple[str, Examples]]:
    """Return the examples of the first run, or of each compared variant's first, with a note on whose they are."""
    if not (comparison and comparison.samples):
        return [(f" ({series[0].name})" if len(series) > 1 else "", pick_examples(series[0].log))]
    firsts = [next(runs) for _, runs in groupby(series, lambda run: run.label)]
    notes = [f" ({run.name}, after {comparison.samples:,.0f} samples)" for run in firsts]
    return list(zip(notes, same_problems([run.log for run in firsts], comparison.samples), strict=True))


def _subject(variants: Sequence[Variant]) -> str:
    """Name the runs for a chart that is saved, and so leaves its page."""
    return "; ".join(
        " ".join([f"{variant.logs[0].benchmark} in {variant.name}", *variant.keys]) for variant in variants
    )
