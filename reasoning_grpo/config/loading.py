"""Build a validated Config from a benchmark's name or file, a system file and key=value overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reasoning_grpo.config.closed import in_its_division
from reasoning_grpo.config.definitions import build_config, closed_benchmarks, read_definition, read_layer, shipped
from reasoning_grpo.config.messages import require_known, suggest
from reasoning_grpo.config.schema import KEYS, Config, short_name
from reasoning_grpo.config.secrets import require_no_secrets
from reasoning_grpo.config.yaml_values import parse_override, yaml_text
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path, write_whole

SCHEDULE_KEYS = ("rollout.max_lag", "rollout.segments", "loss.importance_cap")  # `tune` may put these in a system file


def load_config(benchmark: str, overrides: Sequence[str] = ()) -> Config:
    """Merge these, where later ones win: the shipped benchmark, the given file, the `system=` file, the overrides."""
    closed = closed_benchmarks()
    given = {} if benchmark in closed else read_layer(_find("benchmarks", closed, benchmark))
    base = closed.get(str(given.get("benchmark")) if given else benchmark)
    # `calibrate` writes a new benchmark as open. It is closed once it is among these.
    definition = {key: value for key, value in read_definition(base).items() if key != "division"} if base else {}
    changes = read_changes(overrides)
    definition = _still_applicable(definition, given | changes)

    values: dict[str, Any] = {}
    for layer in (definition, given, changes):
        if _changes(layer, values, "model.name"):
            values.pop("model.revision", None)  # it was a commit of the other model
        if _changes(layer, values, "model.name") or _changes(layer, values, "model.revision"):
            values.pop("model.sha256", None)
        values |= layer
    require_no_secrets(values)  # before validation, whose messages show values
    return in_its_division(build_config(values), given, changes)


def _still_applicable(definition: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Drop the free keys that a benchmark set for an engine or a length limit that the user has replaced."""
    outdated: tuple[str, ...] = ()
    if _changes(later, definition, "system.engine") and short_name(str(later["system.engine"])) not in ("auto", "vllm"):
        outdated += ("system.engine_options",)
    if _changes(later, definition, "rollout.max_new_tokens"):
        outdated += ("bench.median_tokens",)
    return {key: value for key, value in definition.items() if not key.startswith(outdated)}


def _changes(layer: dict[str, Any], values: dict[str, Any], key: str) -> bool:
    return key in layer and layer[key] != values.get(key)


def read_changes(overrides: Sequence[str]) -> dict[str, Any]:
    changes = _parse_overrides(overrides)
    changes = (_read_system(changes.pop("system")) if "system" in changes else {}) | changes
    require_no_secrets(changes)
    return changes


def save_config(config: Config, path: Path) -> None:
    write_whole(path, yaml_text(config.model_dump(mode="json")))


def _find(kind: str, known: dict[str, Path], name: str) -> Path:
    if name in known:
        return known[name]
    if user_path(name).is_file():
        return user_path(name)
    raise BadInput(f"{name!r} is neither a YAML file nor one of the {kind} ({', '.join(known)}).{suggest(name, known)}")


def _read_system(name: str | None) -> dict[str, Any]:
    path = _find("systems", shipped("systems"), name or "")
    values = read_layer(path)
    for key in values:
        if not key.startswith(("system.", "submission.", "format_version")) and key not in SCHEDULE_KEYS:
            allowed = f"system.* and submission.* keys, and {', '.join(SCHEDULE_KEYS)}"
            raise BadInput(f"{path}: a system file holds only {allowed}, not {key}.")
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
