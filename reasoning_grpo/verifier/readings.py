"""Give an answer a second reading where the first one fails. This takes algebra, so only workers run it."""

import re
from itertools import combinations

from reasoning_grpo.verifier import Contract
from reasoning_grpo.verifier.expressions import GREEK, exact_value
from reasoning_grpo.verifier.notation import KEEP
from reasoning_grpo.verifier.set_difference import as_union
from reasoning_grpo.verifier.structure import OR, ORDER, as_interval, equivalent, split_outside
from reasoning_grpo.verifier.units import split_unit

_CAPITAL_OR = re.compile(r"\b(?:OR|Or)\b")
_E = r"(?<![A-Za-z\\_])e(?![A-Za-z_])"
# Nobody writes the constant with a factor of 1, or adds 04 to it.
_SCIENTIFIC = re.compile(r"(?<![\d.])(?!1e)([\d.]++)e(?=[-+][1-9])")
_CONSTANT = re.compile(rf"(?<!\d){_E}|{_E}(?![-+]?\d)|\\exp")
_BOUND = re.compile(rf"({ORDER}) ?{_E}(?! ?[\^(])|{_E}(?= ?(?:{ORDER}))")
_REALS = r"(-\infty,\infty)"  # how notation.py writes them
_SET_BUILDER = re.compile(
    rf"(?:[A-Z] ?= ?)?(?:\\\{{)? ?([a-z]) ?(?:\\in ?(?:R|{re.escape(_REALS)}) ?)?[|:](.+?)(?:\\\}})?"
)
_HAS_A_CONDITION = re.compile(r".*\\\{[^|:]+[|:].*(?:[=<>]|\\[lgn]e).*\\\}")
_EXCLUDED = re.compile(r"^([a-z]) ?\\ne(?![a-z])(.+)")
_DEGREES_IN_A_TERM = re.compile(r"(?<=\d) ?\^\\circ(?= ?[-+})/])")
_VARIABLE = re.compile(rf"(?<![A-Za-z\\])[a-zA-Z](?![A-Za-z])|\\(?:{'|'.join(GREEK.split())})")
_IN_RADIANS = re.compile(r"sin|cos|tan|cot|sec|csc|\\pi")
_APPROXIMATED = re.compile(
    r"(?P<exact>[^=,;]+?) ?\\approx ?(?P<decimal>-?\d++(?:\.(?P<places>\d++))?)"
    r"(?=$|[,;] |(?P<unit> ?(?:\\text|\\%|\^\\circ|[a-z]{2})))"
)


def equivalent_in_any_reading(gold: str, answer: str, contract: Contract) -> bool:
    if contract.knows_words:  # first, or the condition would be read as a list of members
        gold, answer = _without_set_builder(gold), _without_set_builder(answer)
    if equivalent(gold, answer):
        return True
    gold_reading, reading = _reread(gold, beside=answer), _reread(answer, beside=gold)
    if contract.knows_words:
        gold_reading, reading = _plainer(gold_reading), _plainer(reading)
    if (gold_reading, reading) != (gold, answer) and equivalent(gold_reading, reading):
        return True
    return _same_value_given_twice(gold_reading, reading)


def _reread(text: str, beside: str) -> str:
    text = as_union(_CAPITAL_OR.sub("or", text))
    if _CONSTANT.search(beside):  # then 4e-4 is not 0.0004
        text = _SCIENTIFIC.sub(r"\1\\cdot e", text)
    return _BOUND.sub(r"\1 {e}", text)  # in braces, the e of k > e is not taken for a second variable


def _plainer(text: str) -> str:
    """Leave out an approximation and the degree signs of a sum, and write x ≠ 6 as intervals."""
    if r"\approx" in text:
        text = _APPROXIMATED.sub(_without_approximation, text)
    if _VARIABLE.search(text) and not _IN_RADIANS.search(text):
        text = _DEGREES_IN_A_TERM.sub("", text)
    return _without_exclusions(text)


def _without_set_builder(text: str) -> str:
    """Rewrite {x | 1 < x ≤ 4} as (1, 4]. A set with any other condition must match as written."""
    as_it_is = text + KEEP if _HAS_A_CONDITION.fullmatch(text) else text
    if not (builder := _SET_BUILDER.fullmatch(text)):
        return as_it_is
    member = rf"{builder[1]} \in "
    parts = [as_interval(_without_exclusions(part)) for part in split_outside(builder[2], OR)]
    if not all(part.startswith(member) for part in parts):
        return as_it_is
    return r" \cup ".join(part.removeprefix(member) for part in parts)


def _without_exclusions(text: str) -> str:
    """Rewrite x ≠ 6 as the reals without 6."""
    return as_union(_EXCLUDED.sub(lambda match: rf"{match[1]} \in {_REALS} \setminus \{{{match[2]}\}}", text))


def _without_approximation(match: re.Match[str]) -> str:
    """Drop the decimal of 3π ≈ 9.42 if it is right to its last place. Rounding 3.5 to 4 is another answer."""
    written, _ = split_unit(match["exact"].strip())
    value, places = exact_value(written), len(match["places"] or "")
    if value is None or not (value.is_number and value.is_real) or (value.is_rational and not places):
        return match[0]
    if abs(value - exact_value(match["decimal"])) * 10**places >= 1:
        return match[0]
    return f" {written}" if match["unit"] else match["exact"]


def _same_value_given_twice(gold: str, answer: str) -> bool:
    """Accept "1/2 or 0.5" as one value. Every alternative of both answers must equal every other."""
    alternatives = [part.rstrip(", ") for text in (gold, answer) for part in split_outside(text, OR)]
    return len(alternatives) > 2 and all(equivalent(*pair) for pair in combinations(alternatives, 2))
