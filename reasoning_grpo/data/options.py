"""Find the options of multiple-choice questions in columns of their own, and write them out for the prompt."""

import re
from collections.abc import Collection
from string import ascii_uppercase
from typing import Any

from reasoning_grpo.data import columns
from reasoning_grpo.data.golds import listed_answers
from reasoning_grpo.errors import BadInput

_NAME = re.compile(r"(?:answer_|mc_)?(?:option|choice)s?(?:_?[a-h0-9])?|op[a-e]")
_LABELLED = re.compile(r"\(?[A-Za-z][).:]")


def option_columns(names: Collection[str]) -> list[str]:
    letters = columns.matching_columns(names, list("abcdefgh"))
    return [name for name in names if _NAME.fullmatch(columns.plain_name(name))] or (
        letters if len(letters) > 2 else []
    )


def options_of(row: dict[str, Any], place: str, names: list[str]) -> list[str]:
    """Return the options in these columns. Each holds one option, a list, or a mapping from labels."""
    options = []
    for name in names:
        value = columns.cell(row, name)
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # as ARC stores them
            value = dict(zip(value.get("label") or ascii_uppercase, value["text"], strict=False))
        if isinstance(value, dict):
            options += [
                f"({label}) {columns.cell_text(text, place, name)}" for label, text in value.items() if text is not None
            ]
        else:
            options += [columns.cell_text(text, place, name) for text in listed_answers(value)]
    return list(filter(None, options))


def with_options(question: str, options: list[str], answer: str, place: str) -> str:
    """Put each option on a line of its own. Several that have no letters get them."""
    if len(options) > 1 and answer.isdecimal() and not any(answer in re.findall(r"[\d.]+", text) for text in options):
        raise BadInput(
            f"{place}: the answer {answer} is none of the options, so it seems to be an index, which may count from 0 "
            "or from 1. Replace it with the option's letter."
        )
    if 1 < len(options) <= len(ascii_uppercase) and not all(map(_LABELLED.match, options)):
        options = [f"({letter}) {text}" for letter, text in zip(ascii_uppercase, options, strict=False)]
    return "\n".join([question, *options])


def are_left_out(question: str, row: dict[str, Any], names: list[str]) -> bool:
    try:
        options = options_of(row, "", names)
    except BadInput:  # the column holds something else, and is not read
        return False
    return not all(_LABELLED.sub("", option, count=1).strip() in question for option in options)
