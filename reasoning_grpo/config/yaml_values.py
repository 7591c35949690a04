"""Read and write a config's YAML, as dotted keys with text values.

The schema alone decides a value's type. YAML 1.1 would read 1e-6 as text, 010 as 8 and `no` as false, and would let a
repeated key win silently. No schema knows an option's type, so its text is read as JSON: once, where it is parsed.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from reasoning_grpo.config.schema import OPEN_KEYS
from reasoning_grpo.errors import BadInput

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 4
MAX_OPTION_VALUES = 100_000  # YAML's aliases let a small file expand without bound
NULL = ("", "~", "null", "Null", "NULL")


def read_yaml_values(path: Path, open_keys: Collection[str] = OPEN_KEYS) -> dict[str, Any]:
    """Return the file's values by dotted key. They are text, apart from the options under `open_keys`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path} is over 1 MiB, which is too large for a config file.")
        root = _compose(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{path} must hold `key: value` lines.")
    values: dict[str, Any] = {}
    _flatten(root, "", values, str(path), open_keys)
    return values


def yaml_text(sections: dict[str, Any]) -> str:
    """Return nested config values as YAML that `read_yaml_values` reads back exactly."""
    sections = dict(sections)
    for section, name in (key.split(".") for key in OPEN_KEYS):
        if options := sections.get(section, {}).get(name):
            sections[section] = sections[section] | {name: {key: _stored(value) for key, value in options.items()}}
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True, width=110)


def parse_override(key: str, text: str, is_list: bool) -> Any:
    if text in NULL:
        return None
    if is_list:
        return _plain_value(_compose(text if text.startswith("[") else f"[{text.strip('()')}]", key), key)
    return parse_option(text) if _is_option(key, OPEN_KEYS) else text


def parse_option(text: str) -> Any:
    """Return the value of JSON text, or else the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _stored(value: Any) -> Any:
    """Return an option as a YAML scalar if that is unambiguous, and else as JSON text."""
    is_plain_text = isinstance(value, str) and value.isprintable() and parse_option(value) == value
    return value if is_plain_text or value is None or isinstance(value, int) else json.dumps(value)


def _is_option(key: str, open_keys: Collection[str]) -> bool:
    return key.startswith(tuple(f"{name}." for name in open_keys))


@lru_cache(64)  # a review reads its benchmark's file for each log
def _compose(text: bytes | str, source: str) -> Any:
    try:
        return yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{source}, line {line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise BadInput(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise BadInput(f"{source} is nested too deeply to be a config.") from error


def _flatten(
    mapping: yaml.MappingNode, prefix: str, values: dict[str, Any], source: str, open_keys: Collection[str]
) -> None:
    seen = set()
    for name, node in mapping.value:
        key = f"{prefix}{name.value if isinstance(name, yaml.ScalarNode) else '?'}"
        place = f"{source}, line {name.start_mark.line + 1}: {key}"
        if key in seen or key in values:
            raise BadInput(f"{place} is repeated. Keep one.")
        seen.add(key)
        is_option = _is_option(key, open_keys)
        # An option in braces is one JSON value, whose names may hold dots.
        if isinstance(node, yaml.MappingNode) and key.count(".") < MAX_DEPTH and not (is_option and node.flow_style):
            _flatten(node, f"{key}.", values, source, open_keys)
        else:
            values[key] = _option_value(node, place) if is_option else _plain_value(node, place)


def _plain_value(node: yaml.Node, place: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in NULL else node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise BadInput(f"{place} must be one value or a flat list, such as [0, 1].")


def _option_value(root: yaml.Node, place: str) -> Any:
    """Read a scalar as on the command line. Inside a list or a mapping, quotes mark text, as they do in JSON."""
    budget = iter(range(MAX_OPTION_VALUES))

    def value_of(node: yaml.Node, depth: int) -> Any:
        if next(budget, None) is None or depth > 32:
            raise BadInput(f"{place} is too large or too deep for an option.")
        if isinstance(node, yaml.MappingNode):
            return {str(name.value): value_of(item, depth + 1) for name, item in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        text = _plain_value(node, place)
        return text if text is None or (node.style and depth) else parse_option(text)  # type: ignore[attr-defined]

    return value_of(root, 0)
