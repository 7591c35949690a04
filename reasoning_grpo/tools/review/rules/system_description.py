"""Check a submission's systems/SYSTEM.json, with mlperf-logging's checker and against the logs."""

import json
import logging
import tempfile
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from mlperf_logging.system_desc_checker.system_desc_checker import check_system_desc

from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.rules.mlperf_checker import RULESET
from reasoning_grpo.tools.user_files import MAX_BYTES, read_json_object

TO_FILL = "TO BE FILLED IN"
NO_ACCELERATOR = ("n/a", "none", "cpu", "")


def description_findings(path: Path, log: Log) -> Iterator[Finding]:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        yield Finding("system", "The system's description is missing, or over 1 MiB.", file=path)
        return
    try:
        fields = {name: str(value) for name, value in json.loads(path.read_bytes()).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        yield Finding("system", f"This is not a JSON object ({error}).", getattr(error, "lineno", None), file=path)
        return
    for reason in _mlperf_objections(fields):
        yield Finding("system", f"{reason}.", file=path)
    for field, key in (("division", "submission_division"), ("number_of_nodes", "system.nodes")):
        if field in fields and log.first(key) and fields[field].casefold() != str(log.value(key)):
            yield Finding("system", f"{field} is {fields[field]!r}, but the logs say {log.value(key)!r}.", file=path)
    if log.rules.checks_description:
        for field, logged in _contradicted_fields(fields, log):
            if fields.get(field, TO_FILL) != TO_FILL:
                yield Finding("system", f"{field} is {fields[field]!r}, but the logs say {logged!r}.", file=path)
    if open_fields := unfilled(fields):
        yield Finding("system", f"Still to be filled in: {', '.join(open_fields)}.", status="warning", file=path)


def read_description(path: Path) -> dict[str, str]:
    """Return the fields as texts, or none if the file is unusable, which `description_findings` reports."""
    return {name: str(value) for name, value in read_json_object(path).items()}


def unfilled(fields: dict[str, str]) -> list[str]:
    return [name for name, value in fields.items() if TO_FILL in value.upper()]


def _contradicted_fields(fields: dict[str, str], log: Log) -> Iterator[tuple[str, object]]:
    """Yield each field that the log contradicts, with the logged value."""
    if fields.get("submitter", "").strip().casefold() != str(log.value("submission_org")).strip().casefold():
        yield "submitter", log.value("submission_org")
    device, model = str(log.value("device")), fields.get("accelerator_model_name", "").strip().casefold()
    agrees = (model in NO_ACCELERATOR) == (not accelerators(log)) if device == "cpu" else device.casefold() in model
    if not agrees:
        yield "accelerator_model_name", device
    per_node = f"{accelerators(log) / (number(log.value('system.nodes')) or 1):g}"
    if fields.get("accelerators_per_node", "").strip() != per_node:
        yield "accelerators_per_node", per_node


def accelerators(log: Log) -> float:
    """Count the accelerators: one per rank, plus those of an external engine server."""
    rank_devices = 0 if log.value("device") == "cpu" else number(log.value("system.ranks")) or 0
    return rank_devices + (number(log.value("system.engine_devices")) or 0)


def _mlperf_objections(fields: dict[str, str]) -> list[str]:
    """Run MLPerf's checker, which takes only a file of text values and reports only to the root logger."""
    captured = BufferingHandler(capacity=100)
    handlers, logging.root.handlers = logging.root.handlers, [captured]
    try:
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(fields, file)
            file.flush()
            valid, *_ = check_system_desc(file.name, "training", RULESET)
    finally:
        logging.root.handlers = handlers
    arguments: Any = None if valid else captured.buffer[-1].args
    return arguments[-1] if arguments else []
