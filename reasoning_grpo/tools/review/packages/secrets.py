"""Find and mask what is private in a run's files: home folders, and credentials that earlier releases recorded."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from reasoning_grpo.config.schema import KEYS, OPTION_KEYS
from reasoning_grpo.config.secrets import REDACTED, keys_with_secrets
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import without_home
from reasoning_grpo.runtime.output.log import read_log

CONFIG_NAMES = {key.log_name: name for name, key in KEYS.items()}
ENGINE_OPTIONS = "system.engine_options"


def masked(name: str, value: Any) -> Any:
    """Return a config value with *** in place of each part that holds a secret."""
    try:
        if not keys_with_secrets({name: value}):
            return value
        if isinstance(value, dict):
            return {part: masked(f"{name}.{part}", item) for part, item in value.items()}
    except RecursionError:  # too deeply nested to be searched
        return REDACTED
    return [REDACTED] if isinstance(value, list | tuple) else REDACTED


def values_without_home(value: Any) -> Any:
    """Return a config or JSON value with ~ in place of each home folder."""
    if isinstance(value, dict):
        return {values_without_home(name): values_without_home(item) for name, item in value.items()}
    if isinstance(value, list):
        return [values_without_home(item) for item in value]
    return without_home(value) if isinstance(value, str) else value


def secrets_in_file(path: Path) -> list[str]:
    """Name the keys, or else the lines, of a log, a config or a JSON file that hold a secret."""
    lines = dict(enumerate(path.read_text(encoding="utf-8", errors="replace").split("\n"), 1))
    values: dict[str, Any] = defaultdict(list)
    if path.suffix == ".txt":
        for event in read_log(path).events:
            values[CONFIG_NAMES.get(event.key, event.key)].append(event.value)
            for field, value in event.metadata.items():
                values[f"{event.key}.{field}"].append(value)
            lines.pop(event.line, None)
    elif path.suffix == ".yaml":
        try:
            values = read_yaml_values(path)
        except BadInput:  # any of its lines may be an engine option
            return [f"line {number}" for number, text in lines.items() if keys_with_secrets({ENGINE_OPTIONS: text})]
    return keys_with_secrets(values) or [f"line {number}" for number, text in lines.items() if _holds_secret(text)]


def _holds_secret(line: str) -> bool:
    """Search a line that could not be parsed, such as the last one of a killed run."""
    options = {key: line.partition(f'"{key}"')[2] for key in OPTION_KEYS}
    return bool(keys_with_secrets({"line": line.replace('"key":', ""), **options}))
