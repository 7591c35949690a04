"""Give an answer a second reading where the first one fails. This takes algebra, so only workers run it."""

import re
from itertools import combinations

from reasoning_grpo.verifier.set_difference import as_union
from reasoning_grpo.verifier.structure import OR, ORDER, equivalent, split_outside

_CAPITAL_OR = re.compile(r"\b(?:OR|Or)\b")
_E = r"(?<![A-Za-z\\_])e(?![A-Za-z_])"
# Nobody writes the constant with a factor of 1, or adds 04 to it.
_SCIENTIFIC = re.compile(r"(?<![\d.])(?!1e)([\d.]++)e(?=[-+][1-9])")
_CONSTANT = re.compile(rf"(?<!\d){_E}|{_E}(?![-+]?\d)|\\exp")
_BOUND = re.compile(rf"({ORDER}) ?{_E}(?! ?[\^(])|{_E}(?= ?(?:{ORDER}))")


def equivalent_in_any_reading(gold: str, answer: str) -> bool:
    if equivalent(gold, answer):
        return True
    gold_reading, reading = _reread(gold, beside=answer), _reread(answer, beside=gold)
    if (gold_reading, reading) != (gold, answer) and equivalent(gold_reading, reading):
        return True
    return _same_value_given_twice(gold_reading, reading)


def _reread(text: str, beside: str) -> str:
    text = as_union(_CAPITAL_OR.sub("or", text))
    if _CONSTANT.search(beside):  # then 4e-4 is not 0.0004
        text = _SCIENTIFIC.sub(r"\1\\cdot e", text)
    return _BOUND.sub(r"\1 {e}", text)  # in braces, the e of k > e is not taken for a second variable


def _same_value_given_twice(gold: str, answer: str) -> bool:
    """Accept "1/2 or 0.5" as one value. Every alternative of both answers must equal every other."""
    alternatives = [part.rstrip(", ") for text in (gold, answer) for part in split_outside(text, OR)]
    return len(alternatives) > 2 and all(equivalent(*pair) for pair in combinations(alternatives, 2))
