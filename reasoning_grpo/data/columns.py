"""Find a column by name, and read its values as text."""

import json
import math
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from typing import Any

from reasoning_grpo.data.text_tables import as_json_values
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Message

QUESTION_NAMES = ("question", "problem", "prompt", "query")
ANSWER_NAMES = ("answer", "expected_answer", "final_answer", "gold", "ground_truth", "target")
VERL_ANSWER = "reward_model.ground_truth"


def plain_name(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def matching_columns(columns: Collection[str], names: Sequence[str]) -> list[str]:
    return [column for column in columns if plain_name(column) in map(plain_name, names)]


def find_columns(columns: Collection[str], names: Sequence[str], source: str, fix: str) -> list[str]:
    found = [column for column in columns if (column,) == tuple(names)] or matching_columns(columns, names)
    if not found:
        raise BadInput(
            f"{source} has no column named {' or '.join(names)}; it has {', '.join(map(repr, columns))[:300]}. {fix}"
        )
    return found


def find_column(columns: Collection[str], names: Sequence[str], source: str, fix: str) -> str:
    found = find_columns(columns, names, source, fix)
    if len(found) > 1:
        raise BadInput(f"{source} has the columns {' and '.join(map(repr, found))}, and either could be meant. {fix}")
    return found[0]


def column_names(row: dict[str, Any]) -> Iterator[str]:
    """Yield a row's column names, with dotted names for nested fields."""
    for name, value in row.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in column_names(value))


def cell(row: Any, column: str) -> Any:
    if column in row:
        return row[column]
    inside = ((value, column[len(name) + 1 :]) for name, value in row.items() if column.startswith(f"{name}."))
    return next((cell(value, rest) for value, rest in inside if isinstance(value, dict)), None)


def agreed_text(texts: dict[str, str], place: str, fix: str) -> str:
    """Return the value of several candidate columns, and fail if they disagree."""
    if len(distinct := set(texts.values()) - {""}) > 1:
        raise BadInput(
            f"{place}: the columns {' and '.join(map(repr, texts))} differ, and either could be meant. {fix}"
        )
    return distinct.pop() if distinct else ""


def question_text(row: dict[str, Any], place: str, column: str, system: str | None) -> str:
    """Return the question. A chat that is more than prompt.system and one user turn becomes its JSON."""
    value = cell(row, column)
    if not (isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)):
        return cell_text(value, place, column)
    messages = [_message(turn, place, column) for turn in value]
    has_both = system is not None and messages and messages[0]["role"] == "system"
    if has_both and (given := messages.pop(0)["content"]) != cell_text(system, "prompt.system", "it"):
        raise BadInput(
            f"{place}: {column} has a system turn, {given[:200]!r}, which differs from prompt.system. "
            "Set prompt.system=null, so that each row keeps its own."
        )
    if messages and messages[-1]["role"] != "user":
        roles = ", ".join(message["role"] for message in messages)
        raise BadInput(
            f"{place}: {column} holds {len(messages)} turns ({roles[:100]}). "
            "A problem ends with a user turn, so remove those after it."
        )
    if len(messages) > 1 and messages[-1]["content"]:
        return json.dumps(messages, ensure_ascii=False)
    return messages[-1]["content"] if messages else ""


def _message(turn: dict[str, Any], place: str, column: str) -> Message:
    content = cell_text(turn.get("content"), place, f"{column}'s content")
    extras = {name: as_json_values(turn[name]) for name in ("name", "tool_calls", "tool_call_id") if turn.get(name)}
    return {"role": str(turn["role"]), "content": content} | extras


def answer_text(row: dict[str, Any], place: str, column: str) -> str:
    value = cell(row, column)
    if isinstance(value, list):
        if len(value) > 1:
            raise BadInput(
                f"{place}: {column} holds {len(value)} answers, which could be parts or alternatives. "
                "Join parts with commas, or keep one alternative."
            )
        value = value[0] if value else None
    return cell_text(value, place, column)


def cell_text(value: Any, place: str, column: str) -> str:
    """Return a value as text, which is empty if the value is missing. Only Parquet and the hub hold typed numbers."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    if not isinstance(value, str | int | Decimal):
        raise BadInput(f"{place}: {column} holds a {type(value).__name__}. It must be text or a number.")
    text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").replace("\r", "\n").strip()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInput(f"{place}: {column} holds half of a surrogate pair, which is not text.") from error
    return text
