"""Check that a run's files agree wherever two of them hold the same value."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

from reasoning_grpo.config import Config
from reasoning_grpo.config.definitions import build_config
from reasoning_grpo.config.schema import KEYS, OPEN_KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.data.prepared import FORMAT_VERSION, SPLITS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import Event, Log, number, read_log
from reasoning_grpo.output.rows import MetricsRow
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.packages.privacy import masked
from reasoning_grpo.tools.review.rules.step_rules import has_room
from reasoning_grpo.tools.review.run_sets import other_copy, records_of


def copy_findings(log: Log) -> Iterator[Finding]:
    """Compare a submission's two copies of a log, so that the scored log is the one audited and replayed."""
    if not (path := other_copy(log)):
        return
    for ours, theirs in zip_longest(log.events, read_log(path).events):
        if not (ours and theirs) or repr(replace(theirs, line=ours.line)) != repr(ours):
            name = "/".join(path.parts[-2:])
            message = f"{name} is this run's log too, and differs from {(ours or theirs).key} on."
            yield Finding("one-log", message, ours.line if ours else None)
            return


def config_findings(log: Log, logged: Config) -> Iterator[Finding]:
    path = records_of(log).config
    try:
        values = read_yaml_values(path)
        stored = build_config(values)
    except (BadInput, OSError):
        yield Finding("agreement", "The run's config is missing or invalid.", file=path)
        return
    for name, key in KEYS.items():
        if not (event := log.first(key.log_name)):
            continue
        if name not in values and name not in OPEN_KEYS:
            yield Finding("agreement", f"{name} is missing, and the log has it in line {event.line}.", file=path)
        elif stored.value(name) != logged.value(name):
            in_config, in_log = masked(name, stored.value(name)), masked(name, event.value)
            message = f"{name} is {in_config!r}, but {in_log!r} in the log's line {event.line}."
            yield Finding("agreement", message, file=path)


def data_findings(log: Log) -> Iterator[Finding]:
    data = records_of(log).data
    expected = {"format_version": FORMAT_VERSION, "dropped": log.value("dropped_rows")}
    for split in SPLITS:
        expected[split] = {"problems": log.value(f"{split}_samples"), "sha256": log.value(f"{split}_data_sha256")}
    try:
        manifest = dict(data.manifest())
    except (OSError, ValueError, TypeError, RecursionError):
        manifest = {}
    if differing := [name for name, value in expected.items() if manifest.get(name) != value]:
        message = f"It is missing, or differs from the log in {', '.join(differing)}."
        yield Finding("agreement", message, file=data.folder / "manifest.json")


def metrics_findings(log: Log, event: Event, line: int | None, row: MetricsRow | None) -> Iterator[Finding]:
    """Compare one step's row of metrics.jsonl with its event in the log."""
    path, start = records_of(log).metrics, log.first("run_start")
    stored = row.model_dump() if row else {}
    elapsed = number(stored.pop("elapsed_seconds", None))
    if stored != event.value | {name: event.metadata[name] for name in ("step", "samples_count")} or elapsed is None:
        message = f"Step {event.metadata['step']} differs from the log's line {event.line}."
        yield Finding("metrics", message, line, file=path)
    elif start and not has_room(logged_ms := event.time_ms - start.time_ms, elapsed):
        message = (
            f"This step ended after {elapsed:.1f} s, but in the log's line {event.line} after {logged_ms / 1000:.1f}."
        )
        yield Finding("clock", message, line, file=path)
