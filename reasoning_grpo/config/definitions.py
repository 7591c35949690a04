"""Find and read the definitions of closed benchmarks: the shipped ones, their earlier versions, and a consortium's.

A consortium keeps NAME.yaml and its RCP file NAME.json in the folder that REASONING_GRPO_BENCHMARKS names. Under
the name of a shipped provisional benchmark, that file is a calibration: it sets only the CALIBRATION_KEYS.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reasoning_grpo.config.messages import config_fault, require_known
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import FORMAT_VERSION, KEYS, OPEN_KEYS, Config
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.errors import BadInput, InvalidConfig
from reasoning_grpo.files import user_path

BENCHMARKS_VARIABLE = "REASONING_GRPO_BENCHMARKS"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds configs/, the lock and the installer inside the package, and a checkout beside it.
CHECKOUT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
CONFIGS = CHECKOUT / "configs"
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
PINS = ("model.revision", "model.sha256", "data.train_sha256", "data.eval_sha256")
CALIBRATION_KEYS = ("eval.target", "eval.provisional", "eval.first_samples", *PINS)


def shipped(kind: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / kind).glob("*.yaml"))}


def closed_benchmarks() -> dict[str, Path]:
    return shipped("benchmarks") | consortium_benchmarks()


def read_definition(path: Path) -> dict[str, Any]:
    """Read a closed benchmark's values. A consortium's calibration lies over the shipped file of its name."""
    values, base = read_layer(path), shipped("benchmarks").get(path.stem)
    if not base or path.is_relative_to(CONFIGS):
        return values
    values = read_layer(base) | values
    _require_calibration(path, build_config(read_layer(base)), build_config(values))
    return values


def _require_calibration(path: Path, base: Config, calibrated: Config) -> None:
    if not base.eval.provisional:
        cause = f"{path} would replace the shipped benchmark {path.stem}, which is calibrated already."
        raise BadInput(cause, "Give yours another name.")
    settable = {"division", *(key for key in CALIBRATION_KEYS if not (key in PINS and base.value(key)))}
    if others := [key for key in KEYS if key not in settable and calibrated.value(key) != base.value(key)]:
        raise BadInput(
            f"{path} would replace the shipped benchmark {path.stem}, since it changes {', '.join(others)}.",
            "A calibration may set only the target, the first evaluation and the hashes that are not yet pinned. "
            "Remove those keys, or give yours another name.",
        )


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
    paths = _earlier_files(rules.version)
    if rules.inherits_benchmarks:
        paths = closed_benchmarks() | paths
    elif rules.pins_definition:  # a consortium keeps one definition, and the log's hash says whether it is the run's
        paths = consortium_benchmarks() | paths
    return build_config(read_definition(paths[name])) if name in paths else None


def _earlier_files(rules_version: int) -> dict[str, Path]:
    """Return the files that held under these rules, of the benchmarks that have been replaced since."""
    paths = shipped(f"earlier_rules/{rules_version}")
    if rules_version < RULES_VERSION and RULES[rules_version].inherits_benchmarks:
        return _earlier_files(rules_version + 1) | paths
    return paths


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


def consortium_benchmarks() -> dict[str, Path]:
    if not (name := os.environ.get(BENCHMARKS_VARIABLE)):
        return {}
    if not (folder := user_path(name).absolute()).is_dir():
        raise BadInput(f"{BENCHMARKS_VARIABLE} names {folder}, which is not a folder.", "Correct it, or unset it.")
    found = {path.stem: path for path in sorted(folder.glob("[!.]*.yaml"))}
    for stem, path in found.items():
        if str(read_yaml_values(path).get("benchmark")) != stem:
            raise BadInput(f"{path} is in {BENCHMARKS_VARIABLE}.", f"So it must say `benchmark: {stem}`.")
    return found


def definition_sha256(benchmark: str, rules_version: int = RULES_VERSION) -> str | None:
    """Hash a consortium's definition by its keys and texts, so that comments, order and line ends change nothing."""
    if not (path := consortium_benchmarks().get(benchmark)) or benchmark in _earlier_files(rules_version):
        return None
    texts = read_yaml_values(path, open_keys=())
    return hashlib.sha256(json.dumps(texts, sort_keys=True, default=str).encode()).hexdigest()
