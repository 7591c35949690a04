"""Refuse or mask what is private in a submission's files: credentials and home folders."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from reasoning_grpo.config.schema import KEYS, OPTION_KEYS
from reasoning_grpo.config.secrets import REDACTED, environment_secrets, keys_with_secrets
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path, without_home
from reasoning_grpo.output.log import MARK, read_log
from reasoning_grpo.tools.review.packages.scanning import NO_SECRET, secret_lines, text_of

CONFIG_NAMES = {key.log_name: name for name, key in KEYS.items()}
REPEAT_THE_RUNS = (
    "Make the runs again without it. An engine option can name an environment variable instead, as env:NAME."
)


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


def require_no_secret(name: str, content: bytes, allowed: Collection[int] = (), only_known_forms: bool = False) -> None:
    """Refuse a file with a line that seems to hold a credential, unless its number is among those `allowed`."""
    if lines := [line for line in secret_lines(name, content, only_known_forms) if line not in allowed]:
        raise BadInput(
            f"{name} seems to hold a secret in line {', '.join(map(str, lines[:10]))}.",
            f"Remove it. If it is no secret, write `{NO_SECRET}` in that line. "
            f"For a file that must not change, give `package` the option --no-secret {name}:{lines[0]}.",
        )


def require_no_variable(name: str, content: bytes, fix: str = "Read it from the environment instead.") -> None:
    """Refuse a file with the value of an environment variable that is named like a credential."""
    for variable, value in environment_secrets().items():
        encoded = (value.encode(encoding, "replace") for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "cp1252"))
        if any(form in content for form in {os.fsencode(value), *encoded}):
            cause = f"{name} holds the value of {variable}, which may be a secret."
            raise BadInput(cause, f"{fix} If it is no secret, unset {variable}.")


def require_no_home(name: str, content: bytes) -> None:
    home = str(user_path("~")).rstrip("/")
    if home not in ("", "~", "/root") and re.search(re.escape(home) + r"(?![\w.-])", text_of(content)):
        raise BadInput(f"{name} holds the path of your home folder, and a package would ship it.", "Write ~ instead.")


def require_no_recorded_secret(path: Path, allowed: Collection[int]) -> None:
    """Refuse a log or a config with a secret. Values are judged by their keys, since a prompt may say anything."""
    lines = path.read_bytes().split(b"\n")
    values: dict[str, Any] = defaultdict(list)
    if path.suffix == ".txt":
        log = read_log(path)
        for event in log.events:
            values[CONFIG_NAMES.get(event.key, event.key)].append(event.value)
            for field, value in event.metadata.items():
                values[f"{event.key}.{field}"].append(value)
            lines[event.line - 1] = lines[event.line - 1].partition(MARK.encode())[0]
        for number in log.broken_lines:  # such as the last one of a killed run
            line = text_of(lines[number - 1])
            if keys_with_secrets({key: line.partition(f'"{key}"')[2] for key in OPTION_KEYS}):
                raise BadInput(f"{path} seems to hold a secret in line {number}.", REPEAT_THE_RUNS)
    else:
        with suppress(BadInput):  # then all its lines are searched
            values = read_yaml_values(path)
            lines = [line.partition(b"#")[2] for line in lines]
    if keys := keys_with_secrets(values):
        variables = [name for name, value in environment_secrets().items() if value in str(values)]
        way_out = f" If it is no secret, unset {variables[0]}." if variables else ""
        raise BadInput(f"{path} seems to hold a secret in {', '.join(keys)}.", REPEAT_THE_RUNS + way_out)
    require_no_secret(str(path), b"\n".join(lines), allowed)
