"""Say how a run was set up, from its log: its config values, and what it ran on."""

import json
from collections.abc import Sequence
from typing import Any

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.packages.privacy import masked

MAX_VALUE_LENGTH = 80


def setting(log: Log, name: str) -> Any:
    """Return a config value with its secrets masked, or the default of a key that is newer than the log."""
    key = KEYS[name]
    if log.first(key.log_name) or key.field.is_required():
        return masked(name, log.value(key.log_name))
    return json.loads(json.dumps(key.field.default))


def differing_keys(logs: Sequence[Log]) -> list[str]:
    """List the config keys in which the runs differ, except the seed."""
    return [name for name in KEYS if name != "seed" and len({repr(setting(log, name)) for log in logs}) > 1]


def as_overrides(log: Log, names: Sequence[str]) -> list[str]:
    """Write these keys as on the command line."""
    overrides = []
    for name in names:
        value = setting(log, name)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        overrides.append(printable(f"{name}={text[:MAX_VALUE_LENGTH]}"))
    return overrides


def software_used(log: Log) -> str:
    if not log.is_ours:
        return "not logged"
    return printable(f"engine {log.value('generation_backend')}, trainer {setting(log, 'system.trainer')}")


def devices_used(log: Log) -> str:
    device, ranks = log.value("device"), log.value("system.ranks")
    if not (device and ranks):
        return "not logged"
    if device != "cpu":
        return printable(f"{log.value('devices') or ranks} × {device}")
    threads = log.value("cpu_threads")
    each = f" of {threads} {'thread' if threads == 1 else 'threads'}" if threads else ", threads not logged"
    outside = f", and {count} devices of an engine server" if (count := log.value("system.engine_devices")) else ""
    return printable(f"{ranks} × cpu process{each}{outside}")
