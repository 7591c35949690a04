"""Keys that hold names of the user's choice, such as system.engine_options.block_size."""

import json
from contextlib import suppress
from typing import Any


def named_values(key: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ValueError(f"{key} holds names with values. Set one with {key}.NAME=VALUE")
    for name in values:
        if not str(name).isidentifier():
            raise ValueError(f"{key}.{name} is no name of an argument. Write it as Python does, with underscores")
    return typed(values)


def typed(value: Any) -> Any:
    """No schema knows these values, so text that is JSON is read as JSON."""
    if isinstance(value, dict):
        return {str(name): typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value
