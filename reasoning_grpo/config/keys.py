"""How a config key is declared. Validation, help, logging and the rules all follow from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Conflict(ValueError):
    """A key's value does not go with the others'."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Key:
    name: str
    field: FieldInfo
    kind: Literal["fixed", "tunable", "free"]
    mlperf_name: str | None
    since: int = 1  # the version of the rules that brought it

    @property
    def log_name(self) -> str:
        return self.mlperf_name or self.name


def _declare(
    kind: str, default: Any, description: str, mlperf: str | None = None, since: int = 1, **limits: Any
) -> Any:
    extra: dict[str, Any] = {"kind": kind, "mlperf_name": mlperf, "since": since}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def fixed(default: Any, description: str, **options: Any) -> Any:
    """Declare a key that is part of the benchmark: the closed division keeps the shipped value."""
    return _declare("fixed", default, description, **options)


def tunable(default: Any, description: str, **options: Any) -> Any:
    """Declare a key that is the submitter's choice, within the rule that the description states."""
    return _declare("tunable", default, description, **options)


def free(default: Any, description: str, **options: Any) -> Any:
    """Declare a key that never changes the mathematics."""
    return _declare("free", default, description, **options)


def declared_keys(section: type[Section], prefix: str = "") -> Iterator[Key]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from declared_keys(field.annotation, f"{prefix}{name}.")
        else:
            extra: Any = field.json_schema_extra
            yield Key(prefix + name, field, **extra)


def named_values(key: str, values: Any) -> dict[str, Any]:
    """Validate a key that holds options with names of the user's choice, such as system.engine_options.block_size."""
    if not isinstance(values, dict):
        raise ValueError(f"{key} holds names with values. Set one with {key}.NAME=VALUE")
    for name in values:
        if not str(name).isidentifier():
            raise ValueError(f"{key}.{name} is not an argument's name. Write it as Python does, with underscores")
    return values
