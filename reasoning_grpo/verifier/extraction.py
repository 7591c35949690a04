"""Finding the one answer in a completion, in time linear in its length."""

import re
from collections import deque
from typing import Literal

Extraction = Literal["boxed", "last_number"]

_BRACES = re.compile(r"\\boxed\s*+\{|\\[{}]|\\\\(?!boxed)|[{}]")
_DIGITS = r"(?:\d{1,3}(?:(?:,(?:\\!)?|\{,\}|\\,|[\u2009\u202f])\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
_NUMBER = re.compile(
    rf"""
    (?<=[A-Za-z}}])\^\{{?\d\}}?                      # the 2 of cm^2 is no number of its own
    | (?P<number>
        (?:(?<![\w)\]}}%-])[-−–](?:\\?[$€£¥])?)?     # a sign, unless it subtracts or joins
        (?: (?:\d++\ ?)?\\[dt]?frac\{{-?\d++\}}\{{\d++\}}
          | \d++\ \d++/\d++
          | (?:{_DIGITS})
            (?: /\d++(?:\.\d++)? | [eE][-+]?\d++ | :\d\d(?!\d) | [²³½¼¾]
              | (?:\ ?(?:\\times|\\cdot|[×x*])\ ?10)?\^(?:\{{-?\d++\}}|-?\d++)
            )?
        )
    )""",
    re.VERBOSE,
)


def extract_answer(completion: str, extraction: Extraction) -> str | None:
    return last_box(completion) if extraction == "boxed" else last_number(completion)


def last_box(text: str) -> str | None:
    """The contents of the box that closes last."""
    open_braces: list[int | None] = []  # where each box's contents start; None for other braces
    span = None
    first_box = text.find("\\boxed")
    for match in _BRACES.finditer(text, first_box if first_box >= 0 else len(text)):
        token = match[0]
        if token == "{":
            open_braces.append(None)
        elif token.startswith("\\boxed"):
            open_braces.append(match.end())
        elif token == "}" and open_braces and (start := open_braces.pop()) is not None:
            span = slice(start, match.start())
    return None if span is None else text[span]


def last_number(text: str) -> str | None:
    found = deque((match["number"] for match in _NUMBER.finditer(text) if match["number"]), maxlen=1)
    return found[0] if found else None
