"""From a benchmark's name or file, a system file and key=value overrides to a checked Config."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from reasoning_grpo.config.consortium import BENCHMARKS_VARIABLE, consortium_benchmarks
from reasoning_grpo.config.messages import config_fault, require_known, suggest
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import FORMAT_VERSION, KEYS, OPEN_KEYS, RECIPE_KEYS, Config
from reasoning_grpo.config.yaml_values import parse_override, read_yaml_values
from reasoning_grpo.errors import BadInput, InvalidConfig
from reasoning_grpo.files import user_path, write_whole

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds configs/ inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def shipped(kind: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / kind).glob("*.yaml"))}


def closed_benchmarks() -> dict[str, Path]:
    return shipped("benchmarks") | consortium_benchmarks(taken=shipped("benchmarks"))


def load_config(benchmark: str, overrides: Sequence[str] = ()) -> Config:
    """Later layers win: the shipped benchmark, the given file, the `system=` file, the overrides."""
    closed = closed_benchmarks()
    given = {} if benchmark in closed else _read_layer(_find("benchmarks", closed, benchmark))
    base = closed.get(str(given.get("benchmark")) if given else benchmark)
    # `calibrate` writes a new benchmark as open. It is closed once it is among these.
    definition = {key: value for key, value in _read_layer(base).items() if key != "division"} if base else {}
    layers = [definition, given, read_changes(overrides)]

    values: dict[str, Any] = {}
    for layer in layers:
        if _changes(layer, values, "model.name"):
            values.pop("model.revision", None)  # it was a commit of the other model
        if _changes(layer, values, "model.name") or _changes(layer, values, "model.revision"):
            values.pop("model.sha256", None)
        values |= layer
    return _in_its_division(build_config(values))


def _changes(layer: dict[str, Any], values: dict[str, Any], key: str) -> bool:
    return key in layer and layer[key] != values.get(key)


def read_changes(overrides: Sequence[str]) -> dict[str, Any]:
    changes = _parse_overrides(overrides)
    return (_read_system(changes.pop("system")) if "system" in changes else {}) | changes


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
        raise InvalidConfig([config_fault(one) for one in error.errors()]) from error


def changed(config: Config, changes: dict[str, Any]) -> Config:
    return build_config(config.values() | changes)


def shipped_benchmark(name: str, rules_version: int) -> Config | None:
    """The definition of a closed benchmark, as it was under these rules."""
    earlier = rules_version != RULES_VERSION
    path = (shipped(f"earlier_rules/{rules_version}") if earlier else closed_benchmarks()).get(name)
    return build_config(_read_layer(path)) if path else None


def closed_division_violations(config: Config, rules_version: int = RULES_VERSION) -> dict[str, str]:
    """A message for each key that the closed division does not allow as it is."""
    if not (reference := shipped_benchmark(config.benchmark, rules_version)):
        message = (
            f"benchmark: the closed division has only {', '.join(closed_benchmarks())}. "
            f"If {config.benchmark} is a consortium's, set {BENCHMARKS_VARIABLE} to the folder of its definition."
        )
        return {"benchmark": message}
    names = fixed_differences(config, reference)
    if not (reference.data.train_sha256 and reference.data.eval_sha256):
        # With no hash to hold another source to, the source itself is fixed.
        names += [name for name in KEYS if name.startswith("data.") and config.value(name) != reference.value(name)]
    return {
        name: f"{name} is fixed at {reference.value(name)!r} in the closed division, not {config.value(name)!r}."
        for name in names
    }


def fixed_differences(config: Config, reference: Config) -> list[str]:
    """Lag needs an importance weight, so under lag a recipe without one takes the default."""
    values = reference.values()
    if config.rollout.max_lag and reference.loss.importance_cap is None:
        values["loss.importance_cap"] = KEYS["loss.importance_cap"].field.default
    return [name for name, key in KEYS.items() if key.kind == "fixed" and config.value(name) != values[name]]


def as_begun(config: Config, earlier: Config, rules_version: int) -> Config:
    """For resuming. Where a benchmark has changed since the run began, the run keeps the recipe that it had."""
    then, now = (shipped_benchmark(config.benchmark, version) for version in (rules_version, RULES_VERSION))
    if not (then and now):
        return config
    moved = [name for name in RECIPE_KEYS if then.value(name) != now.value(name) == config.value(name)]
    begun = changed(config, {name: earlier.value(name) for name in moved})
    return changed(begun, {"division": "open"}) if closed_division_violations(begun) else begun


def _in_its_division(config: Config) -> Config:
    """A config that earlier rules would have called closed still runs, in the open division."""
    if config.division != "closed" or not (violations := closed_division_violations(config)):
        return config
    if not all(_was_shipped(config, name) for name in violations):
        raise BadInput("\n".join([*violations.values(), "Add division=open to run with these changes."]))
    note = f"{config.benchmark} has changed in {', '.join(violations)}. With the earlier values, this run is open."
    print(f"Note: {note}", file=sys.stderr)
    return changed(config, {"division": "open"})


def _was_shipped(config: Config, name: str) -> bool:
    earlier = (shipped_benchmark(config.benchmark, version) for version in RULES if version >= KEYS[name].since)
    return any(one and one.value(name) == config.value(name) for one in earlier)


def save_config(config: Config, path: Path) -> None:
    write_whole(path, yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=110))


def _find(kind: str, known: dict[str, Path], name: str) -> Path:
    if name in known:
        return known[name]
    if user_path(name).is_file():
        return user_path(name)
    raise BadInput(f"{name!r} is neither a YAML file nor one of the {kind} ({', '.join(known)}).{suggest(name, known)}")


def _read_layer(path: Path) -> dict[str, Any]:
    values = read_yaml_values(path)
    version = str(values.get("format_version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise BadInput(f"{path} has format_version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    # A section whose lines are all commented out reads as null.
    values = {key: value for key, value in values.items() if not (key in {*SECTIONS, *OPEN_KEYS} and value is None)}
    for key in values:
        require_known(key, f"{path}: ")
    return values


def _read_system(name: str | None) -> dict[str, Any]:
    path = _find("systems", shipped("systems"), name or "")
    values = _read_layer(path)
    for key in values:
        if not key.startswith(("system.", "submission.", "format_version")):
            raise BadInput(f"{path}: a system file holds only system.* and submission.* keys, not {key}.")
    return values


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise BadInput(f"Expected key=value, such as max_steps=10, not {override!r}.")
        if key in values:
            raise BadInput(f"{key} is repeated. Keep one.")
        if key != "system":
            require_known(key)
        values[key] = parse_override(key, text, key in KEYS and "tuple" in str(KEYS[key].field.annotation))
    return values
