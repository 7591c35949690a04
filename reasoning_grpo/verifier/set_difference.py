"""Rewrite a difference of sets of real numbers as a union, which structure.py can compare."""

import re
from typing import Any

import sympy

from reasoning_grpo.verifier.expressions import exact_value
from reasoning_grpo.verifier.structure import encloses, split_outside, with_both_signs

# A plain minus counts only before braces, since (1,7) - (2,3) may be a difference of vectors.
_WITHOUT = r"\\(?:(?:small)?setminus|backslash)(?![A-Za-z])|(?<=[)\]}]) ?- ?(?=\\\{)"
_UNION = r"\\cup\b"
_NAMED = re.compile(r"((?:[^=]*?(?:=|\\in\b))?)(.*)")
Spellings = dict[Any, str]  # how the answer wrote each number


def as_union(text: str) -> str:
    r"""Rewrite (1,7) \setminus \{4\} as (1,4) \cup (4,7). Return any other text as it is."""
    if not re.search(_WITHOUT, text) or not (named := _NAMED.fullmatch(text)):
        return text
    spellings: Spellings = {}
    try:
        numbers = _read_set(named[2].strip(), spellings)
        parts = numbers.args if isinstance(numbers, sympy.Union) else [numbers]
        return named[1] + " " + r" \cup ".join(_written(part, spellings) for part in parts)
    except (ValueError, TypeError):  # SymPy raises TypeError for numbers that it cannot order
        return text


def _read_set(text: str, spellings: Spellings) -> Any:
    whole, *removed = split_outside(text, _WITHOUT)
    terms = [_read_term(term, spellings) for term in split_outside(whole, _UNION)]
    taken = sympy.Union(*(_read_term(term, spellings) for term in removed))
    numbers = sympy.Union(*terms) - taken
    if numbers != sympy.Union(*terms[:-1], terms[-1] - taken):
        raise ValueError("Without brackets, the difference may apply to the whole union or to its last set.")
    return numbers


def _read_term(text: str, spellings: Spellings) -> Any:
    if text.startswith(r"\{") and text.endswith(r"\}"):
        members = split_outside(text[2:-2], ",")
        return sympy.FiniteSet(*(_read_number(member, spellings) for member in with_both_signs(members)))
    if not (text.startswith(("(", "[")) and text.endswith((")", "]")) and encloses(text[1:-1])):
        raise ValueError("This is no set.")
    bounds = split_outside(text[1:-1], ",")
    if len(bounds) == 1:
        return _read_set(bounds[0], spellings)
    low, high = (_read_number(bound, spellings) for bound in bounds)
    is_open = text[0] == "(", text[-1] == ")"
    interval = sympy.Interval(low, high, *is_open)
    if not isinstance(interval, sympy.Interval) or (interval.left_open, interval.right_open) != is_open:
        raise ValueError("The bounds are out of order, or the interval includes infinity.")
    return interval


def _read_number(text: str, spellings: Spellings) -> Any:
    number = exact_value(text)
    if number is None or not (number.is_number and number.is_extended_real):
        raise ValueError("This is no real number.")
    spellings[number] = text
    return number


def _written(part: Any, spellings: Spellings) -> str:
    if isinstance(part, sympy.Interval):
        opener, closer = "(" if part.left_open else "[", ")" if part.right_open else "]"
        return f"{opener}{spellings[part.start]}, {spellings[part.end]}{closer}"
    if isinstance(part, sympy.FiniteSet) or part is sympy.EmptySet:
        return r"\{" + ", ".join(spellings[member] for member in part) + r"\}"
    raise ValueError("SymPy could not work out the difference.")
