"""Extract the answer from a completion, in time linear in its length."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal

from reasoning_grpo.verifier.notation import MINUS_SIGNS

Extraction = Literal["boxed", "last_number"]

_BRACES = re.compile(r"\\boxed\s*+\{|\\[{}]|\\\\(?!boxed)|[{}]")
_DIGITS = r"(?:\d{1,3}(?:(?:,(?:\\!)?|\{,\}|\\,|[\u2009\u202f])\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
_NUMBER = re.compile(
    rf"""
    (?<=[A-Za-z}}])[_^](?:\{{[^{{}}]{{1,40}}+\}}|-?\d++)  # the 2 of cm^2 or x_2 is not a number by itself
    | (?P<number>
        (?:(?<![\w)\]}}%-])[-{MINUS_SIGNS}](?:\\?[$€£¥])?)?     # a sign, unless it subtracts or joins
        (?: (?:\d++\ ?)?\\[dt]?frac(?:\{{(?:[^{{}}]|\{{[^{{}}]{{0,40}}+\}}){{1,40}}+\}}|\d){{2}}
          | (?:\d++\ ?)?(?:\\sqrt(?:\[\d\])?|√)\ ?(?:\{{[^{{}}]{{1,40}}+\}}|\d++)
          | \d++\ \d++/\d++
          | (?:{_DIGITS})
            (?: /\d++(?:\.\d++)? | [eE][-+]?\d++ | :\d\d(?!\d) | [²³½¼¾] | \ ?(?:\\pi\b|π)
              | (?:\ ?(?:\\times|\\cdot|[×x*])\ ?10)?\^(?:\{{[^{{}}]{{1,40}}+\}}|-?\d++)
            )?
        )
    )""",
    re.VERBOSE,
)


def extract_answer(completion: str, extraction: Extraction) -> str | None:
    return last_box(completion) if extraction == "boxed" else last_number(completion)


def last_box(text: str) -> str | None:
    """Return the contents of the box that closes last."""
    span = deque(box_spans(text), maxlen=1)
    return text[span[0]] if span else None


def box_spans(text: str) -> Iterator[slice]:
    """Yield the span of each complete box's contents, in the order in which the boxes close."""
    open_braces: list[int | None] = []  # where each box's contents start; None for other braces
    first_box = text.find("\\boxed")
    for match in _BRACES.finditer(text, first_box if first_box >= 0 else len(text)):
        token = match[0]
        if token == "{":
            open_braces.append(None)
        elif token.startswith("\\boxed"):
            open_braces.append(match.end())
        elif token == "}" and open_braces and (start := open_braces.pop()) is not None:
            yield slice(start, match.start())


def last_number(text: str) -> str | None:
    found = deque((match["number"] for match in _NUMBER.finditer(text) if match["number"]), maxlen=1)
    return found[0] if found else None
