"""Publish a reviewed round: results.csv, and a static site with a page for each result."""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reasoning_grpo import __version__
from reasoning_grpo.config.rules import PRECISIONS
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import without_home, write_whole
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.report.drawing import SIGNATURE, write_page
from reasoning_grpo.tools.review.packages.manifest import PACKAGED_FIELD
from reasoning_grpo.tools.review.packages.secrets import masked
from reasoning_grpo.tools.review.round import Result
from reasoning_grpo.tools.review.scoring.ranking import contest_key
from reasoning_grpo.tools.tables import csv_text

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


def require_site_folder(folder: Path, packages: Sequence[Path]) -> None:
    """Refuse a folder that cannot be written, or in which a file that is not of an earlier site would be lost."""
    if any(folder.resolve().is_relative_to(package.resolve()) for package in packages):
        raise BadInput(f"--output: {folder} lies inside a package, which it would change.", "Choose another folder.")
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BadInput(f"--output: {existing} is no folder that you can write to.", "Choose another.")
    for path in _site_files(folder):
        content = path.read_bytes() if path.is_file() else b""
        if not (content.startswith(CSV_START) if path.name == TABLE else SIGNATURE in content):
            raise BadInput(
                f"--output: {path} is not from `review`, so it is not overwritten.", "Choose another folder."
            )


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
        write_page("result.html", folder / row["page"], row=row, **_details(result))
    tables = sorted(contests.values(), key=lambda table: (table[0]["benchmark"], table[0]["division"]))
    lists = {"tables": tables, "apart": apart, "failed": failed, "rows": rows}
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


def _details(result: Result) -> dict[str, Any]:
    score = result.score if result.passed else None
    logs = score.runs.logs if score else []
    tests = [
        test
        | {key: _text(test[key]) for key in ("subject", "detail")}
        | {"findings": [_text(finding) for finding in test["findings"] if finding != test["detail"]]}
        for test in sorted(result.tests, key=lambda test: test["status"] != "failed")
    ]
    described = {name: value for name, value in result.description.items() if value and name != PACKAGED_FIELD}
    return {
        "tests": tests,
        "score": score,
        "assurance": result.assurance,
        "runs": [(log, log.curve()[-1:]) for log in logs],
        "settings": _settings(logs[0]) if logs and logs[0].is_ours else {},
        "description": {_text(name): _text(_masked(value)) for name, value in described.items()},
    }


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
