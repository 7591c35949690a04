"""The closed division: fixed keys keep the benchmark's values, and tunable keys stay within their ranges."""

import math
import sys
from typing import Any

from reasoning_grpo.config.definitions import (
    BENCHMARKS_VARIABLE,
    build_config,
    changed,
    closed_benchmarks,
    shipped_benchmark,
)
from reasoning_grpo.config.engine_options import speculates_with
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import KEYS, RECIPE_KEYS, Config
from reasoning_grpo.errors import BadInput, InvalidConfig
from reasoning_grpo.files import without_home


def in_its_division(config: Config, from_file: dict[str, Any], overrides: dict[str, Any]) -> Config:
    """Refuse a closed config that breaks the division's rules. One that an earlier release stored runs as open."""
    if config.division == "closed" and (violations := closed_division_violations(config)):
        is_overridden = any(key == name or key.startswith(f"{name}.") for key in overrides for name in violations)
        if is_overridden or not _is_earlier_definition(from_file):
            raise _not_closed(violations)
        note = f"{config.benchmark} has changed in {', '.join(violations)}. With the earlier values, this run is open."
        print(f"Note: {note}", file=sys.stderr)
        return changed(config, {"division": "open"})
    if not config.resume:  # a run that began before the ranges may still be finished
        require_closed_ranges(config)
    return config


def require_closed_ranges(config: Config) -> None:
    if violations := range_violations(config):
        raise _not_closed(violations)


def closed_division_violations(
    config: Config, rules_version: int = RULES_VERSION, definition: Config | None = None
) -> dict[str, str]:
    """Return a message for each fixed key that differs from the benchmark's definition, and for speculation."""
    if not (reference := definition or shipped_benchmark(config.benchmark, rules_version)):
        message = (
            f"benchmark: the closed division has only {', '.join(closed_benchmarks())}. "
            f"If {config.benchmark} is a consortium's, set {BENCHMARKS_VARIABLE} to the folder of its definition."
        )
        return {"benchmark": message}
    names = fixed_differences(config, reference)
    if not (reference.data.train_sha256 and reference.data.eval_sha256):
        # With no hash to hold another source to, the source itself is fixed.
        sources = (name for name in KEYS if name.startswith("data."))
        names += [name for name in sources if _portable(config.value(name)) != _portable(reference.value(name))]
    violations = {
        name: f"{name} is fixed at {reference.value(name)!r} in the closed division, not {config.value(name)!r}."
        for name in names
    }
    is_banned = RULES[rules_version].bans_speculation or not config.system.has_custom_engine
    if is_banned and speculates_with(config.system.engine_options):
        message = "system.engine_options asks for speculative decoding, which the closed division does not allow."
        violations["system.engine_options"] = message
    return violations


def fixed_differences(config: Config, reference: Config) -> list[str]:
    """Return the fixed keys that differ. Lag needs importance sampling, so a recipe without it takes the default."""
    values = reference.values()
    if config.rollout.max_lag and reference.loss.importance_cap is None and not reference.loss.importance_mask:
        values["loss.importance_cap"] = KEYS["loss.importance_cap"].field.default
    fixed = [name for name, key in KEYS.items() if key.kind == "fixed"]
    return [name for name in fixed if _portable(config.value(name)) != _portable(values[name])]


def _portable(value: Any) -> Any:
    """Write a home folder as ~, as a package does."""
    return without_home(value) if isinstance(value, str) else value


def as_begun(config: Config, earlier: Config, rules_version: int) -> Config:
    """Give a resumed run the recipe that it began with, where its benchmark has changed since."""
    then, now = (shipped_benchmark(config.benchmark, version) for version in (rules_version, RULES_VERSION))
    if not (then and now):
        return config
    moved = [name for name in RECIPE_KEYS if then.value(name) != now.value(name) == config.value(name)]
    begun = changed(config, {name: earlier.value(name) for name in moved})
    return changed(begun, {"division": "open"}) if closed_division_violations(begun) else begun


def _is_earlier_definition(values: dict[str, Any]) -> bool:
    """Test whether a file is, as a whole, a closed config of an earlier release, such as one that a run stored."""
    try:
        config = build_config(values)
    except InvalidConfig:
        return False
    return any(not closed_division_violations(config, version) for version in RULES if version != RULES_VERSION)


def closed_ranges(config: Config, shipped_config: Config) -> dict[str, tuple[float, float]]:
    """Return each range. As in MLPerf's GRPO benchmark, the learning rate scales with the square root of the batch."""
    prompts, adamw = shipped_config.prompts_per_step, shipped_config.optimizer
    rate = adamw.learning_rate * math.sqrt(config.prompts_per_step / prompts)
    return {
        "max_steps": (1, 100 * shipped_config.max_steps),
        "prompts_per_step": (math.ceil(prompts / 4), 16 * prompts),
        "optimizer.learning_rate": (rate / 2, rate * 2),
        "optimizer.warmup_steps": (0, adamw.warmup_steps + 10),
    }


def range_violations(
    config: Config, rules_version: int = RULES_VERSION, definition: Config | None = None
) -> dict[str, str]:
    """Return a message for each tunable key that is outside its range."""
    if config.division != "closed":
        return {}
    if not (reference := definition or shipped_benchmark(config.benchmark, rules_version)):
        return {}
    return {
        name: f"{name} is {config.value(name):g}, outside the closed division's {low:g} to {high:g}."
        for name, (low, high) in closed_ranges(config, reference).items()
        if not low * (1 - 1e-5) <= config.value(name) <= high * (1 + 1e-5)  # the ends as the message rounds them
    }


def _not_closed(violations: dict[str, str]) -> BadInput:
    return BadInput("\n".join([*violations.values(), "Add division=open to run with these changes."]))
