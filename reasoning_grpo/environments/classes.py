"""Import an environment's class, and find out what it offers."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reasoning_grpo.errors import BadInput, first_line

SHIPPED = {"guess": "reasoning_grpo.data.hidden_numbers:HiddenNumber"}
KEY = "environment.name"
DETERMINISM = "Its replies must follow from the row and the model's turns alone, so seed any randomness from the row."


@dataclass(frozen=True)
class EnvironmentClass:
    name: str
    factory: Callable[[], Any]
    tools: dict[str, Callable[..., Any]]  # none if it exchanges plain text, through `respond`
    gives_reward: bool


def is_custom(name: str | None) -> bool:
    """Test whether the name stands for code that does not ship with the benchmark."""
    return name is not None and name not in SHIPPED


def import_environment(name: str) -> EnvironmentClass:
    """Import a shipped environment, or `module:Class` from PYTHONPATH or the working folder."""
    if is_custom(name) and "" not in sys.path:
        sys.path.append("")
    try:
        found = pkgutil.resolve_name(SHIPPED.get(name, name))
    except Exception as error:  # whatever the module raises
        cause = f"{KEY}: cannot import {name} ({error!r})."
        fix = "Name its module without .py." if ".py:" in name else "Put its module in this folder or on PYTHONPATH."
        raise BadInput(cause, fix, key=KEY) from error

    fix = "Write it as in examples/calculator.py."
    methods: dict[str, Any] = dict(inspect.getmembers(found, inspect.isfunction)) if inspect.isclass(found) else {}
    if "reset" not in methods:
        raise BadInput(f"{KEY}: {name} is not a class with a method `reset`.", fix, key=KEY)
    public = {method: function for method, function in methods.items() if not method.startswith("_")}
    tools = {method: function for method, function in public.items() if method not in ("reset", "get_reward")}
    if not tools:
        raise BadInput(f"{KEY}: {name} has no method `respond`, and no public method to be a tool.", fix, key=KEY)
    return EnvironmentClass(name, found, {} if "respond" in methods else tools, gives_reward="get_reward" in methods)


def has_custom_reward(reward: str | None, name: str | None) -> bool:
    """Test whether verifier.reward or the environment of this name gives the rewards, in place of the verifier."""
    return bool(reward or (name and import_environment(name).gives_reward))


def tool_schemas(name: str | None) -> list[dict[str, Any]]:
    """Describe each tool of this environment for a chat template, from its type hints and its docstring."""
    if not (name and (tools := import_environment(name).tools)):
        return []
    from transformers.utils import get_json_schema  # an environment's own processes do without Transformers

    try:
        return list(map(get_json_schema, tools.values()))
    except Exception as error:  # a type hint may raise anything as it is evaluated
        raise BadInput(
            f"{KEY}: a public method of {name} cannot be a tool: {first_line(error).rstrip('.!')}.",
            "Give it type hints and a docstring with an `Args:` section, or begin its name with an underscore. "
            "To exchange plain text, name it `respond`.",
            key=KEY,
        ) from error
