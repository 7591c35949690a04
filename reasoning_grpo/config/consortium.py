"""A consortium's own closed benchmarks: NAME.yaml and its RCP file NAME.json, in a folder that the user names."""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path

from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path

BENCHMARKS_VARIABLE = "REASONING_GRPO_BENCHMARKS"


def consortium_benchmarks(taken: Collection[str] = ()) -> dict[str, Path]:
    if not (name := os.environ.get(BENCHMARKS_VARIABLE)):
        return {}
    if not (folder := user_path(name).absolute()).is_dir():
        raise BadInput(f"{BENCHMARKS_VARIABLE} names {folder}, which is not a folder.", "Correct it, or unset it.")
    found = {path.stem: path for path in sorted(folder.glob("[!.]*.yaml"))}
    for stem, path in found.items():
        if stem in taken:
            raise BadInput(f"{path} would replace the shipped benchmark {stem}.", "Give yours another name.")
        if str(read_yaml_values(path).get("benchmark")) != stem:
            raise BadInput(f"{path} is in {BENCHMARKS_VARIABLE}.", f"So it must say `benchmark: {stem}`.")
    return found


def definition_sha256(benchmark: str) -> str | None:
    """Of its keys and values, so that comments, order and line ends change nothing. A shipped one has none."""
    if not (path := consortium_benchmarks().get(benchmark)):
        return None
    return hashlib.sha256(json.dumps(read_yaml_values(path), sort_keys=True, default=str).encode()).hexdigest()
