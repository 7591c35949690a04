"""Write the page about one run or several."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.colors import to_hex

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import CheckResult
from reasoning_grpo.tools.report.charts import Series, draw_charts
from reasoning_grpo.tools.report.drawing import require_replaceable, write_page
from reasoning_grpo.tools.report.examples import pick_examples
from reasoning_grpo.tools.review.packages.secrets import masked
from reasoning_grpo.tools.review.rules.check import check_set
from reasoning_grpo.tools.review.run_sets import MIN_RUNS, RunSet, failed_manifests
from reasoning_grpo.tools.review.scoring.ranking import ranked
from reasoning_grpo.tools.review.scoring.references import References, shipped_references
from reasoning_grpo.tools.review.scoring.score import Score, score_runs

CAUSES_SHOWN = 3


def write_report(
    sets: Sequence[RunSet],
    path: Path,
    references: References | None = None,
    target: float | None = None,
    audited: Sequence[Score] = (),
) -> bool:
    """Write the page, and return whether everything on it passes its checks. `audited` has the scores, if any."""
    require_replaceable(path)
    series: list[Series] = []
    scores, rows, colours = [], [], {}
    checks = failed_manifests(sets)
    differing = _differing_keys([log for runs in sets for log in runs.logs])
    reviewed = {score.runs.logs[0].path: score for score in audited}
    for index, runs in enumerate(sets):
        score = None
        if len(runs.logs) >= MIN_RUNS:
            score = reviewed.get(runs.logs[0].path) or score_runs(runs, references)
        results = score.checks if score else check_set(runs)
        checks += [*results, *([score.verdict] if score else [])]
        scores += [score] if score else []
        colours[id(score)] = to_hex(f"C{index}") if len(sets) > 1 else None
        for position, log in enumerate(runs.logs):
            colour = to_hex(f"C{index if len(sets) > 1 else position}")
            settings = [f"{name}={json.dumps(_setting(log, name), ensure_ascii=False)[:80]}" for name in differing]
            series.append(Series(log, "; ".join([runs.name, *settings]), colour, references or shipped_references(log)))
            rows.append({"run": series[-1], "check": results[position], "curve": log.curve()})

    logs = [run.log for run in series]
    targets = [target] if target else sorted(set(filter(None, (number(log.value("target_accuracy")) for log in logs))))
    main_charts, other_charts = draw_charts(series, targets)
    passed = all(result.passed for result in checks)
    write_page(
        "page.html",
        path,
        benchmarks=", ".join(dict.fromkeys(log.benchmark for log in logs)),
        passed=passed,
        is_audited=len(scores) == len(sets) and all(score.is_audited for score in scores),
        causes=_causes(logs, checks)[:CAUSES_SHOWN],
        models=list(dict.fromkeys(str(_setting(log, "model.name")) for log in logs if log.is_ours)),
        hardware=list(dict.fromkeys(map(_hardware, logs))),
        provisional=any(log.value("target_provisional") for log in logs),
        targets=targets,
        scores=[(score, standing.cells(), colours[id(score)]) for score, standing in ranked(scores)],
        rows=rows,
        checks=[result for result in checks if result.findings],
        main_charts=main_charts,
        other_charts=other_charts,
        examples=pick_examples(logs[0]),
    )
    return passed


def _differing_keys(logs: Sequence[Log]) -> list[str]:
    """List the config keys in which the runs differ, except the seed, which has a column."""
    return [name for name in KEYS if name != "seed" and len({repr(_setting(log, name)) for log in logs}) > 1]


def _setting(log: Log, name: str) -> Any:
    """Return a config value with its secrets masked, or the default of a key that is newer than the log."""
    key = KEYS[name]
    if log.first(key.log_name) or key.field.is_required():
        return masked(name, log.value(key.log_name))
    return json.loads(json.dumps(key.field.default))


def _causes(logs: Sequence[Log], checks: Sequence[CheckResult]) -> list[str]:
    """Say why runs ended early, and then which rules they break."""
    stops = [stop for log in logs for stop in log.all("run_stop")]
    faults = [str(stop.metadata["reason"]) for stop in stops if "reason" in stop.metadata]
    return list(dict.fromkeys([*faults, *(finding.message for result in checks for finding in result.failures)]))


def _hardware(log: Log) -> str:
    if not (log.value("device") and log.value("system.ranks")):
        return str(log.value("submission_platform") or "not logged")
    devices = f"{log.value('devices') or log.value('system.ranks')} × {log.value('device')}"
    return f"{devices} in {log.value('lowest_numerical_precision_in_linear')}, engine {log.value('generation_backend')}"
