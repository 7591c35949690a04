"""Gathers what the page says, and writes it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.colors import to_hex

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.runtime.output.rows import EvalRow, UnreadableRecord, read_rows
from reasoning_grpo.tools.findings import CheckResult
from reasoning_grpo.tools.report.charts import Series, draw_charts
from reasoning_grpo.tools.report.drawing import require_replaceable, write_page
from reasoning_grpo.tools.review.check import check_set
from reasoning_grpo.tools.review.ranking import ranked
from reasoning_grpo.tools.review.references import References, shipped_references
from reasoning_grpo.tools.review.run_sets import FEWEST_RUNS, RunSet, records_of
from reasoning_grpo.tools.review.score import score_runs

ANSWERS_OF_A_KIND = 3
RUNS_WITH_ANSWERS = 3


def write_report(
    sets: Sequence[RunSet], path: Path, references: References | None = None, target: float | None = None
) -> bool:
    """Returns whether everything on the page keeps the rules."""
    require_replaceable(path)
    series: list[Series] = []
    scores, rows, colours = [], [], {}
    checks: list[CheckResult] = []
    differing = _differing_keys([log for runs in sets for log in runs.logs])
    for index, runs in enumerate(sets):
        score = score_runs(runs, references) if len(runs.logs) >= FEWEST_RUNS else None
        results = score.checks if score else check_set(runs)
        checks += [*results, *([score.verdict] if score else [])]
        scores += [score] if score else []
        colours[id(runs)] = to_hex(f"C{index}") if len(sets) > 1 else None
        for position, log in enumerate(runs.logs):
            colour = to_hex(f"C{index if len(sets) > 1 else position}")
            settings = [f"{name}={json.dumps(_setting(log, name), ensure_ascii=False)[:80]}" for name in differing]
            series.append(Series(log, "; ".join([runs.name, *settings]), colour, references or shipped_references(log)))
            rows.append({"run": series[-1], "check": results[position], "curve": log.curve()})

    logs = [run.log for run in series]
    targets = [target] if target else sorted({one for log in logs if (one := number(log.value("target_accuracy")))})
    answers = [(place, found) for place, log in enumerate(logs, 1) if (found := _graded_answers(log))]
    passed = all(result.passed for result in checks)
    write_page(
        "page.html",
        path,
        benchmarks=", ".join(dict.fromkeys(log.benchmark for log in logs)),
        passed=passed,
        provisional=any(log.value("target_provisional") for log in logs),
        targets=targets,
        scores=[(score, standing.cells(), colours[id(score.runs)]) for score, standing in ranked(scores)],
        rows=rows,
        checks=[result for result in checks if result.findings],
        charts=draw_charts(series, targets),
        answers=answers[:RUNS_WITH_ANSWERS],
    )
    return passed


def _differing_keys(logs: Sequence[Log]) -> list[str]:
    """The seed has a column of its own."""
    return [name for name in KEYS if name != "seed" and len({repr(_setting(log, name)) for log in logs}) > 1]


def _setting(log: Log, name: str) -> Any:
    """A key that is younger than the log had its default."""
    key = KEYS[name]
    if log.first(key.log_name) or key.field.is_required():
        return log.value(key.log_name)
    return json.loads(json.dumps(key.field.default))


def _graded_answers(log: Log) -> list[Any]:
    """The first few right and wrong answers of the last evaluation."""
    evaluations = log.all("eval_accuracy")
    step = evaluations[-1].metadata.get("step") if evaluations else None
    rows: list[EvalRow] = []
    if type(step) is int:
        with suppress(UnreadableRecord, OSError):  # a log may come without its records
            rows = [row for _, row in read_rows(records_of(log).evaluation(step), EvalRow)]
    return [row for kind in (True, False) for row in [row for row in rows if row.correct == kind][:ANSWERS_OF_A_KIND]]
