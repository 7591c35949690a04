"""Say what is wrong with a key or a value, and what may have been meant."""

import difflib
from collections.abc import Iterable
from typing import Any

from reasoning_grpo.config.keys import Conflict
from reasoning_grpo.config.schema import KEYS, OPEN_KEYS
from reasoning_grpo.errors import BadInput

# What other trainers call these keys.
OTHER_NAMES = {"lr": "optimizer.learning_rate", **dict.fromkeys(["logger", "report_to", "wandb"], "system.trackers")}


def require_known(key: str, place: str = "") -> None:
    if key not in KEYS and not key.startswith(tuple(f"{name}." for name in OPEN_KEYS)):
        ending = key.rpartition(".")[2]
        alike = [name for name in KEYS if name.rpartition(".")[2] == ending or name == OTHER_NAMES.get(ending)]
        endings = difflib.get_close_matches(ending, [name.rpartition(".")[2] for name in KEYS], n=1, cutoff=0.75)
        near = [name for name in KEYS if name.rpartition(".")[2] in endings]
        hint = suggest(key, alike, cutoff=0) or suggest(key, KEYS, cutoff=0.7) or suggest(key, near, cutoff=0)
        raise BadInput(f"{place}{key} is not a config key.{hint} `reasoning-grpo run --help` lists them all.")


def suggest(word: str, options: Iterable[str], cutoff: float = 0.5) -> str:
    nearest = difflib.get_close_matches(word, list(options), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def config_fault(error: Any) -> BadInput:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    raised = error.get("ctx", {}).get("error")
    return BadInput(_explain(key, error), key=raised.key if isinstance(raised, Conflict) else key)


def _explain(key: str, error: Any) -> str:
    if error["type"] == "value_error":
        return f"{error['ctx']['error']}.".replace("?.", "?")
    if error["type"] == "missing" and key == ".".join(map(str, error["loc"])):
        return f"{key} is missing. Set it, or start from a shipped benchmark with `benchmark: tiny`."
    if error["type"] in ("missing", "too_long", "tuple_type"):
        return f"{key}: {error['input']!r} is not a list of the right length. {KEYS[key].field.description}"
    hint = ""
    if error["type"] == "literal_error":
        hint = suggest(str(error["input"]), error["ctx"]["expected"].split("'")[1::2], cutoff=0.6)
        if key == "system.precision" and "8" in str(error["input"]):
            hint = " The trainer has no 8-bit form. For the engine, see system.engine_options.quantization."
    return f"{key}: {error['msg']}; got {error['input']!r:.200}.{hint}"
