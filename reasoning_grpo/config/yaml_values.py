"""YAML as dotted keys with text values.

The schema alone decides a value's type. YAML 1.1 would read 1e-6 as text, 010 as 8 and
`no` as false, and would let a repeated key win silently.
"""

from pathlib import Path
from typing import Any

import yaml

from reasoning_grpo.errors import BadInput

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 4
NULL = ("", "~", "null", "Null", "NULL")


def read_yaml_values(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path} is over 1 MiB, which is too large for a config file.")
        root = _compose(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{path} must hold `key: value` lines.")
    values: dict[str, Any] = {}
    _flatten(root, "", values, str(path))
    return values


def parse_override(key: str, text: str, is_list: bool) -> Any:
    if text in NULL:
        return None
    if not is_list:
        return text
    return _plain_value(_compose(text if text.startswith("[") else f"[{text.strip('()')}]", key), key)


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


def _flatten(mapping: yaml.MappingNode, prefix: str, values: dict[str, Any], source: str) -> None:
    seen = set()
    for name, node in mapping.value:
        key = f"{prefix}{name.value if isinstance(name, yaml.ScalarNode) else '?'}"
        place = f"{source}, line {name.start_mark.line + 1}: {key}"
        if key in seen or key in values:
            raise BadInput(f"{place} is repeated. Keep one.")
        seen.add(key)
        if isinstance(node, yaml.MappingNode) and key.count(".") < MAX_DEPTH:
            _flatten(node, f"{key}.", values, source)
        else:
            values[key] = _plain_value(node, place)


def _plain_value(node: yaml.Node, place: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in NULL else node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise BadInput(f"{place} must be one value or a flat list, such as [0, 1].")
