"""Read the JSON files that users hand in, and keep a command from overwriting a file of theirs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from reasoning_grpo.errors import BadInput

Stored = TypeVar("Stored")
MAX_BYTES = 2**20


def read_json_object(path: Path) -> dict[str, Any]:
    """Return a small file's fields, or none if it is missing, over 1 MiB or no JSON object."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def read_versioned(
    path: Path, validate: Callable[[Any], Stored], version: int, max_bytes: int, kind: str, fix: str
) -> Stored:
    """Read a JSON file that states its format_version. `kind` and `fix` go into the message if it is unusable."""
    if not path.is_file() or path.stat().st_size > max_bytes:
        raise BadInput(f"{path} is not a file of at most {max_bytes // 2**20} MiB.", fix)
    try:
        fields = json.loads(path.read_bytes())
        if (stated := fields["format_version"]) != version:
            raise BadInput(f"{path} has format_version {stated!r}; this release reads {version}.", "Upgrade it.")
        return validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise BadInput(f"{path} is not {kind} ({'.'.join(map(str, fault['loc']))}: {fault['msg']}).", fix) from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BadInput(f"{path} is not {kind} ({error!r:.100}).", fix) from error


def require_replaceable(path: Path, is_ours: Callable[[bytes], bool], option: str = "--output") -> None:
    """Refuse a place that cannot be written, or that holds a file which the same command did not write."""
    if not path.absolute().parent.is_dir():
        raise BadInput(f"{option}: the folder of {path} does not exist.", "Make it, or choose another.")
    if path.exists() and not (path.is_file() and is_ours(path.read_bytes())):
        raise BadInput(f"{path} is not from this command, so it is not overwritten.", f"Choose another {option}.")
