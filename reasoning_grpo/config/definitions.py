"""Find and read the definitions of closed benchmarks: the shipped ones, their earlier versions, and a consortium's.

A consortium keeps NAME.yaml and its RCP file NAME.json in the folder that REASONING_GRPO_BENCHMARKS names.
"""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reasoning_grpo.config.messages import config_fault, require_known
from reasoning_grpo.config.rules import RULES
from reasoning_grpo.config.schema import FORMAT_VERSION, KEYS, OPEN_KEYS, Config
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.errors import BadInput, InvalidConfig
from reasoning_grpo.files import user_path

BENCHMARKS_VARIABLE = "REASONING_GRPO_BENCHMARKS"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds configs/ inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def shipped(kind: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / kind).glob("*.yaml"))}


def closed_benchmarks() -> dict[str, Path]:
    return shipped("benchmarks") | consortium_benchmarks(taken=shipped("benchmarks"))


def build_config(values: dict[str, Any]) -> Config:
    nested: dict[str, Any] = {section: {} for section in SECTIONS}
    for key, value in values.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:  # copied, since an open key's values may come from another config
            place[section] = dict(place[section]) if isinstance(place.get(section), dict) else {}
            place = place[section]
        place[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise InvalidConfig(list(map(config_fault, error.errors()))) from error


def changed(config: Config, changes: dict[str, Any]) -> Config:
    return build_config(config.values() | changes)


def shipped_benchmark(name: str, rules_version: int) -> Config | None:
    """Return a closed benchmark's definition as it was under these rules."""
    if not (rules := RULES.get(rules_version)):
        return None
    paths = closed_benchmarks() if rules.is_current else shipped(f"earlier_rules/{rules.version}")
    if rules.pins_definition:  # a consortium keeps one definition, and the log's hash says whether it is the run's
        paths = consortium_benchmarks() | paths
    return build_config(read_layer(paths[name])) if name in paths else None


def read_layer(path: Path) -> dict[str, Any]:
    values = read_yaml_values(path)
    version = str(values.get("format_version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise BadInput(f"{path} has format_version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    # A section whose lines are all commented out reads as null.
    values = {key: value for key, value in values.items() if not (key in {*SECTIONS, *OPEN_KEYS} and value is None)}
    for key in values:
        require_known(key, f"{path}: ")
    return values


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
    """Hash a consortium's definition by its keys and texts, so that comments, order and line ends change nothing."""
    if not (path := consortium_benchmarks().get(benchmark)):
        return None
    texts = read_yaml_values(path, open_keys=())
    return hashlib.sha256(json.dumps(texts, sort_keys=True, default=str).encode()).hexdigest()
