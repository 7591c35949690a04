"""Publish a reviewed round: results.csv, and a static site with a page for each result."""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.colors import to_hex

from reasoning_grpo import __version__
from reasoning_grpo.config.rules import PRECISIONS
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import without_home, write_whole
from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.display import csv_text
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.report.charts import Series, charts_of
from reasoning_grpo.tools.report.phases import mean_phase_times, metric
from reasoning_grpo.tools.report.rendering import Chart, is_our_page, render_all, write_page
from reasoning_grpo.tools.report.settings import as_overrides, devices_used, differing_keys, software_used
from reasoning_grpo.tools.review.packages.manifest import PACKAGED_FIELD
from reasoning_grpo.tools.review.packages.privacy import masked
from reasoning_grpo.tools.review.round import Result
from reasoning_grpo.tools.review.run_sets import minutes_to_target, run_number
from reasoning_grpo.tools.review.scoring.ranking import contest_key
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.user_files import require_replaceable

INDEX, TABLE = "index.html", "results.csv"
PAGE = re.compile(r"result-\d+\.html")
COLUMNS = [
    *("id", "submitter", "system", "benchmark", "division", "review", "rank", "ties_with_above", "minutes"),
    *("interval_low", "interval_high", "joules", "target", "provisional", "rules_version", "runs"),
    *("first_evaluation_samples", "first_evaluation_minutes", "first_evaluation_accuracy"),
    *("availability", "system_name", "nodes", "host_processor", "accelerators", "software", "precision"),
    *("audited", "verified", "reason", "package", "page"),
]
CSV_START = b'"id","submitter","system",'
DESCRIBED = {
    "availability": "status",
    "system_name": "system_name",
    "nodes": "number_of_nodes",
    "host_processor": "host_processor_model_name",
    "software": "framework",
}
MAX_TEXT_LENGTH = 1000
TOO_SMALL = ("tiny", "puzzle", "guess")  # on an accelerator, their time is that of launching kernels
NO_SETTINGS = ("submission.", "data.train", "data.eval", "model.name")  # names and places, which decide nothing
RESULT_CHARTS = ("Accuracy against time", "Mean reward", "Throughput (tokens/s per device)", "Time by phase")


def require_site_folder(folder: Path, packages: Sequence[Path]) -> None:
    """Refuse a folder that cannot be written, or in which a file that is not of an earlier site would be lost."""
    if any(folder.resolve().is_relative_to(package.resolve()) for package in packages):
        raise BadInput(f"--output: {folder} lies inside a package, which it would change.", "Choose another folder.")
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BadInput(f"--output: {existing} is no folder that you can write to.", "Choose another.")
    for path in _site_files(folder):
        require_replaceable(path, _is_our_table if path.name == TABLE else is_our_page)


def _is_our_table(content: bytes) -> bool:
    return content.startswith(CSV_START)


def write_site(results: Sequence[Result], folder: Path) -> None:
    """Write all files before any replaces an earlier one, so that a full disk leaves the earlier site whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as scratch:
        _write_files(results, Path(scratch))
        written = {path.replace(folder / path.name) for path in _site_files(Path(scratch))}
    for path in set(_site_files(folder)) - written:  # a page of an earlier, larger round
        path.unlink()


def _write_files(results: Sequence[Result], folder: Path) -> None:
    rows = list(map(result_row, results))
    contests, apart, failed = defaultdict(list), [], []
    for result, row in zip(results, rows, strict=True):
        if not (result.passed and result.score):
            failed.append(row)
        elif row["rank"]:
            contests[contest_key(result.score)].append(row)
        else:
            apart.append(row)
    tables = sorted(contests.values(), key=lambda table: (table[0]["benchmark"], table[0]["division"]))
    logs = {result.number: result.score.runs.logs[0] for result in results if result.passed and result.score}
    setups = {result.number: _setup(result, logs[result.number]) for result in results if result.number in logs}
    table_of = {row["id"]: table for table in tables for row in table}
    for table in tables:
        keys = [key for key in differing_keys([logs[row["id"]] for row in table]) if not key.startswith(NO_SETTINGS)]
        for row in table:
            setups[row["id"]]["keys"] = list(map(_text, as_overrides(logs[row["id"]], keys)))
    for result, row in zip(results, rows, strict=True):
        place = {"row": row, "ties": _ties(row, table_of.get(row["id"], [])), "setup": setups.get(row["id"])}
        write_page("result.html", folder / row["page"], too_small=TOO_SMALL, **place, **_details(result))
    lists = {"tables": tables, "apart": apart, "failed": failed, "rows": rows, "setups": setups, "too_small": TOO_SMALL}
    assurances = {result.number: result.assurance for result in results}
    write_page("site.html", folder / INDEX, assurances=assurances, version=__version__, **lists)
    write_whole(folder / TABLE, csv_text([COLUMNS, *(row.values() for row in rows)]))


def result_row(result: Result) -> dict[str, Any]:
    """Return a result's row of results.csv. One that failed has no figure."""
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {
        "id": result.number,
        "review": "passed" if result.passed else "failed",
        "verified": "; ".join(result.assurance.verified),
        "reason": result.cause,
        "package": result.package,
        "page": f"result-{result.number}.html",
    }
    if (score := result.score) and (standing := result.standing):
        log = score.runs.logs[0]
        row |= {column: _masked(result.description.get(name, "")) for column, name in DESCRIBED.items()}
        row |= {name: getattr(standing, name) for name in ("submitter", "system", "accelerators", "runs", "audited")}
        row |= {
            "benchmark": log.benchmark,
            "division": str(log.value("submission_division")),
            "target": number(log.value("target_accuracy")),
            "provisional": log.value("target_provisional") is True,
            "rules_version": log.rules_version if log.is_ours else None,
            "precision": ", ".join(dict.fromkeys(str(log.value(key)) for key in PRECISIONS if log.first(key))),
        }
        if result.passed:
            figures = ("rank", "ties_with_above", "minutes", "interval_low", "interval_high")
            row |= {name: getattr(standing, name) for name in figures}
            row |= {"joules": score.joules, "reason": score.unranked_because}
            if first := score.first_evaluation:
                row |= {f"first_evaluation_{name}": value for name, value in asdict(first).items()}
    return {name: _text(value) if isinstance(value, str) else value for name, value in row.items()}


def _setup(result: Result, log: Log) -> dict[str, Any]:
    """Say what the runs used, by their logs. The submitter's description says only what the system has."""
    processors, cores = (
        result.description.get(name) for name in ("host_processors_per_node", "host_processor_core_count")
    )
    return {
        "software": _text(software_used(log)),
        "devices": _text(devices_used(log)),
        "cores": _text(_masked(f"{processors} × {cores} cores")) if processors and cores else "",
        "keys": [],
    }


def _ties(row: dict[str, Any], table: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the neighbours whose times cannot be told from this result's."""
    tied = [pair for pair in pairwise(table) if pair[1]["ties_with_above"] and row in pair]
    return [other for pair in tied for other in pair if other is not row]


def _parts_in_score(score: Score) -> list[str]:
    """Say for each run what the olympic mean does with it."""
    fastest, *_, slowest = sorted(score.runs.scored, key=minutes_to_target)
    parts = {log.path: "counts" for log in score.runs.scored}
    parts |= {fastest.path: "dropped as fastest", slowest.path: "dropped as slowest"}
    return [parts.get(log.path, "outside the scored window") for log in score.runs.logs]


def _charts(result: Result, logs: Sequence[Log]) -> list[Chart]:
    series = [Series(log, "", to_hex(f"C{run}"), None, f"run {run_number(log, run)}") for run, log in enumerate(logs)]
    target = number(logs[0].value("target_accuracy"))
    main, others = charts_of(series, [target] if target else [])
    subject = _text(f"Result {result.number}: {logs[0].benchmark} on {logs[0].value('submission_platform')}")
    return render_all({title: (main | others)[title] for title in RESULT_CHARTS}, subject)


def _throughput(log: Log) -> float | None:
    """Return the generated tokens per second on the clock, over all devices."""
    tokens = sum(metric(step, "generated_tokens") or 0 for step in log.all("tracked_stats"))
    return tokens / log.seconds if tokens and log.seconds else None


def _details(result: Result) -> dict[str, Any]:
    score = result.score if result.passed else None
    logs = score.runs.logs if score else []
    tests = [
        test
        | {"subject": _text(test["subject"]), "detail": _for_the_public(test["detail"], test["status"])}
        | {
            "findings": [
                _for_the_public(finding, test["status"]) for finding in test["findings"] if finding != test["detail"]
            ]
        }
        for test in sorted(result.tests, key=lambda test: test["status"] != "failed")
    ]
    described = {name: value for name, value in result.description.items() if value and name != PACKAGED_FIELD}
    return {
        "tests": tests,
        "score": score,
        "assurance": result.assurance,
        "runs": [(run_number(log, run), log, log.curve()[-1:], _throughput(log)) for run, log in enumerate(logs)],
        "parts": _parts_in_score(score) if score and score.minutes else [],
        "charts": _charts(result, logs) if logs else [],
        "phases": {f"Mean of the {len(logs)} runs": mean_phase_times(logs)} if logs else {},
        "sha256": result.package_sha256,
        "settings": _settings(logs[0]) if logs and logs[0].is_ours else {},
        "description": {_text(name): _text(_masked(value)) for name, value in described.items()},
    }


def _for_the_public(message: str, status: str) -> str:
    """Leave out the sentences that tell the reviewer which option to give."""
    kept = " ".join(
        sentence for sentence in re.split(r"(?<=\.) ", message) if not re.search(r"(?<![\w-])--[a-z]", sentence)
    )
    return _text(kept or ("The reviewer did not run this test." if message and status == "skipped" else message))


def _settings(log: Log) -> dict[str, str]:
    """Return the hyperparameters, and the system keys that differ from their defaults."""
    settings = {}
    for name, key in KEYS.items():
        value = log.value(key.log_name)
        default = list(key.field.default) if isinstance(key.field.default, tuple) else key.field.default
        is_hyperparameter = key.kind == "tunable" and not name.startswith(("seed", "data."))
        if log.first(key.log_name) and (is_hyperparameter or (name.startswith("system.") and value != default)):
            settings[name] = _text(json.dumps(masked(name, value), ensure_ascii=False))
    return settings


def _masked(text: str) -> str:
    return str(masked("description", text))


def _text(text: str) -> str:
    return printable(without_home(text))[:MAX_TEXT_LENGTH]


def _site_files(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in entries if path.name in (INDEX, TABLE) or PAGE.fullmatch(path.name)]
