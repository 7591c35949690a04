"""Finding a column by name, and reading its values as text."""

import math
import unicodedata
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

from reasoning_grpo.errors import BadInput

QUESTION_NAMES = ("question", "problem", "prompt", "query")
ANSWER_NAMES = ("answer", "expected_answer", "final_answer", "gold", "ground_truth", "target")


def plain_name(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def matching_columns(columns: Collection[str], names: Sequence[str]) -> list[str]:
    return [column for column in columns if plain_name(column) in map(plain_name, names)]


def find_column(columns: Collection[str], names: Sequence[str], source: str, fix: str) -> str:
    found = [column for column in columns if (column,) == tuple(names)] or matching_columns(columns, names)
    if not found:
        raise BadInput(
            f"{source} has no column named {' or '.join(names)}; it has {', '.join(map(repr, columns))[:300]}. {fix}"
        )
    if len(found) > 1:
        raise BadInput(f"{source} has the columns {' and '.join(map(repr, found))}, and either could be meant. {fix}")
    return found[0]


def cell_text(value: Any, place: str, column: str) -> str:
    """The value as text; empty if it is missing. Only Parquet and the hub hold typed numbers."""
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


def final_answer(text: str) -> str:
    """GSM8K puts the worked solution first, and the answer after ####."""
    return text.rpartition("####")[2].strip()
