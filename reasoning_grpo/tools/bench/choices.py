"""The values that `tune` tries."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from reasoning_grpo.config.schema import KEYS, OPTION_KEYS, Config, SystemConfig
from reasoning_grpo.config.secrets import require_no_secrets
from reasoning_grpo.config.yaml_values import parse_option, parse_override
from reasoning_grpo.errors import BadInput

Choices = dict[str, list[Any]]
LAG, SEGMENTS = "rollout.max_lag", "rollout.segments"
FSDP_TRAINER_KEYS = ("system.activation_checkpointing", "system.keep_gathered", "system.compile")


def split_choices(overrides: Sequence[str]) -> tuple[list[str], Choices]:
    """Separate plain overrides from lists of values to try, such as system.compile=false,true."""
    settings, choices = [], {}
    for override in overrides:
        key, _, text = override.partition("=")
        if key.startswith(tuple(f"{name}." for name in OPTION_KEYS)) and "," in text and text[0] not in "[{":
            choices[key] = [parse_option(part.strip()) for part in text.split(",")]
            _require_no_secrets(key, choices[key])
            continue
        annotation: Any = KEYS[key].field.annotation if key in KEYS else str
        takes_commas = "tuple" in str(annotation) or (
            "str" in str(annotation) and key not in ("system.engine", "system.trainer")
        )
        if "," not in text or takes_commas:
            settings.append(override)
        elif not key.startswith("system.") and key not in (LAG, SEGMENTS):
            raise BadInput(f"{key} cannot be tuned: only system.* keys, {SEGMENTS} and {LAG} can. Give it one value.")
        else:
            parsed = [parse_override(key, part.strip(), False) for part in text.strip("[]").split(",")]
            _require_no_secrets(key, parsed)  # before validation, whose messages show values
            try:
                choices[key] = TypeAdapter(list[annotation]).validate_python(parsed)
            except ValidationError as error:
                first = error.errors()[0]
                raise BadInput(f"{key}: {first['msg']}; got {first['input']!r}.") from error
    return settings, choices


def _require_no_secrets(key: str, values: list[Any]) -> None:
    for value in values:
        require_no_secrets({key: value})


def default_choices(system: SystemConfig, on_cpu: bool) -> Choices:
    """List the likeliest gains first, in case the time runs out."""
    tokens = system.micro_batch(on_cpu)
    choices: Choices = {
        "system.micro_batch_tokens": [2 * tokens, 4 * tokens, max(1, tokens // 2)],
        "system.rollout_ranks": [0, system.ranks // 2, system.ranks // 4],
        "system.activation_checkpointing": [False, True],
        "system.engine_sequences": [2 * system.engine_sequences],
    }
    if system.training_ranks > 1 or not on_cpu:
        choices["system.keep_gathered"] = [True, False]
    if not on_cpu:
        choices["system.engine_memory"] = [0.6, 0.8]
    if system.ranks % 2 == 0 and system.engine != "transformers":
        choices["system.engine_tensor_parallel"] = [2]
    choices["system.compile"] = [False, True]
    if system.has_custom_trainer:
        return {key: values for key, values in choices.items() if key not in FSDP_TRAINER_KEYS}
    return choices


def schedule_choices(config: Config) -> Choices:
    """List the schedules to try. Lag without segments gains only where rollouts can overlap training."""
    choices: Choices = {} if config.selection.min_candidates else {SEGMENTS: [2, 4]}
    return choices | ({LAG: [1, 4]} if config.system.ranks > 1 else {})


def with_legal_schedule(config: Config, changes: dict[str, Any], tried: str) -> dict[str, Any]:
    """Add what the tried key needs: lag for its segments, fewer segments for its lag, and importance sampling."""
    if tried not in (LAG, SEGMENTS):
        return changes
    values = config.values() | changes
    lag, segments = values[LAG], values[SEGMENTS]
    if tried == SEGMENTS:
        lag = max(lag, segments - 1)
    else:
        segments = min(segments, lag + 1)
    cap = config.loss.importance_cap or (KEYS["loss.importance_cap"].field.default if lag else None)
    return changes | {LAG: lag, SEGMENTS: segments, "loss.importance_cap": cap}
