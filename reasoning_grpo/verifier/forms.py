"""Compare answers in forms that are no algebra: choices, bases, ordinals, clock times and quantified equations."""

import re
from typing import NamedTuple

from reasoning_grpo.verifier import Contract
from reasoning_grpo.verifier.fast_path import compare_plain
from reasoning_grpo.verifier.multiple_choice import compare_choices, compare_selections, may_take_back
from reasoning_grpo.verifier.notation import as_written, balanced, unwrap
from reasoning_grpo.verifier.words import keep_unknown_words

_NUMBERS = re.compile(r"(?:[-\d.,{}]|\\frac|\\\$)*+")  # the common case, which has no word to look up
_BASE_WORDS = "two three four five six seven eight nine ten eleven twelve"
_BASE_OF = {word: str(base) for base, word in enumerate(_BASE_WORDS.split(), 2)} | {"sixteen": "16"}
_BASE = rf"(?:[1-9]\d?|{'|'.join(_BASE_OF)})"
_NUMERAL = re.compile(
    rf"""(?<![\w.^}}])(?: (?P<digits>\d[\dA-F]*+(?:\.[\dA-F]++)?) | \((?P<enclosed>\d[\dA-F]++)\) )
    (?P<base>
        _(?: [1-9]\d?+ | \{{(?:\\text\{{base\}}\ ?)?{_BASE}\}} | \{{\({_BASE}\)\}} | \({_BASE}\) )
      | \ ?\\text\{{(?:in\ )?base(?:\}}[ -]?{_BASE}\b | [ -]{_BASE}\}})
      | \ ?\\text\{{\((?:in\ )?base(?:\}}\ ?{_BASE}\) | [ -]{_BASE}\)\}})
      | \ (?:in\ )?base[ -]{_BASE}\b | \ ?\((?:in\ )?base[ -]{_BASE}\)
    )
    (?![\w{{^(]|\\text\{{[A-Z]\}})  # or the index belongs to what follows, as in 3 · ₁₀C₂
    """,
    re.VERBOSE,
)
_ENDING = "(?:st|nd|rd|th)"
# Only a whole member of a list is an ordinal. In a + 2nd, the letters are variables.
_ORDINAL = re.compile(
    rf"""(?:^|(?<=,)|(?<=,\ )|(?<=and\ )|(?<=and\}}\ ))(?P<number>\d++)
    (?P<ending> \^\{{(?:\\text\{{{_ENDING}\}}|{_ENDING})\}} | [\^ ]?\\text\{{{_ENDING}\}} | -?{_ENDING} )
    (?=$|,|\ ?\\text|\ [a-z]{{3}})""",
    re.VERBOSE,
)
_CLOCK = re.compile(r"(?P<hour>[01]?\d|2[0-3])(?P<rest>(?::[0-5]\d){0,2}) ?(?:\(?(?P<half>[ap])\.? ?m\.?\)?)?")
_QUANTIFIER = re.compile(r"\(? ?(?:\\forall(?![A-Za-z])|(?:\\text\{ ?)?\(?,? ?\bfor (?:all|every|any|each)\b)")
_VARIABLES = r"[a-z](?:,[a-z])*+"
_REALS = r"(-\infty,\infty)"  # how notation.py writes them
_DOMAIN_OF = {
    **dict.fromkeys(["real", rf"\in{_REALS}", r"\inR"], "reals"),
    **dict.fromkeys(["positivereal", ">0", rf"\in{_REALS}^+"], "positive reals"),
    **dict.fromkeys(["integer", r"\in\mathbbZ"], "integers"),
    **dict.fromkeys(["positiveinteger", r"\in\mathbbZ^+"], "positive integers"),
    **dict.fromkeys(["natural", r"\in\mathbbN"], "natural numbers"),
    **dict.fromkeys(["rational", r"\in\mathbbQ"], "rationals"),
}
_RANGE = re.compile(rf"(?P<kind>(?:positive)?(?:real|integer|natural|rational))?(?:numbers?|s(?=[a-z]))?{_VARIABLES}")


class _Time(NamedTuple):
    hour: str
    rest: str  # the minutes and seconds, as ":MM:SS"
    half: str | None  # "a" or "p"


def compare_forms(gold: str, answer: str, contract: Contract) -> bool | tuple[str, str]:
    """Return whether two normalised answers agree, or else what is left of them for the algebra."""
    if contract.knows_words and may_take_back(gold, keep_unknown_words(answer)):
        return False
    values = compare_choices(gold, answer)
    if isinstance(values, bool):
        return values
    if (same_time := _compare_times(*values)) is not None:
        return same_time
    gold, answer = (_without_ordinals(_NUMERAL.sub(_in_one_spelling, text)) for text in _without_quantifiers(*values))
    return compare_values(gold, answer, contract)


def compare_values(gold: str, answer: str, contract: Contract) -> bool | tuple[str, str]:
    """Like `compare_forms`, for numbers with their units, words, and selections of options."""
    if contract.knows_words and not _NUMBERS.fullmatch(gold + answer):
        if (same_selection := compare_selections(gold, answer)) is not None:
            return same_selection
        gold, answer = keep_unknown_words(gold), keep_unknown_words(answer)
    agree = compare_plain(gold, answer)
    return (gold, answer) if agree is None else agree


def _in_one_spelling(numeral: re.Match[str]) -> str:
    """Write a numeral's base as an index in braces. Base ten needs none."""
    digits = numeral["digits"] or numeral["enclosed"]
    (written,) = re.findall(rf"{_BASE}\b", numeral["base"])
    base = _BASE_OF.get(written, written)
    if any(int(digit, 16) >= int(base) for digit in digits.replace(".", "")):
        return numeral[0]  # no numeral, but a product such as 2A_{10}
    return digits if base == "10" else f"{digits}_{{{base}}}"


def _without_ordinals(text: str) -> str:
    return _ORDINAL.sub(
        lambda match: match["number"] if _ending(match["number"]) in match["ending"] else match[0], text
    )


def _ending(number: str) -> str:
    return "th" if number[-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}.get(number[-1], "th")


def _compare_times(gold: str, answer: str) -> bool | None:
    """Compare two times of day, or return None unless one of them has a.m. or p.m."""
    first, second = _time(gold), _time(answer)
    if not (first and second and (first.half or second.half)):
        return None
    if first.rest != second.rest:
        return False
    first_hour, second_hour = _hour_of_day(first), _hour_of_day(second)
    if first_hour is None or second_hour is None:  # like a unit, the half of the day may be left out
        return int(first.hour) == int(second.hour)
    return first_hour == second_hour


def _time(text: str) -> _Time | None:
    match = _CLOCK.fullmatch(as_written(text.replace("{:}", ":")).casefold())
    if not match or not (1 <= int(match["hour"]) <= 12 if match["half"] else match["rest"]):
        return None
    return _Time(match["hour"], f"{match['rest']}:00:00"[:6], match["half"])


def _hour_of_day(time: _Time) -> int | None:
    """Return the hour from 0 to 23, or None if the time could be in either half of the day."""
    if time.half:
        return int(time.hour) % 12 + (12 if time.half == "p" else 0)
    return int(time.hour) if int(time.hour) > 12 or time.hour.startswith("0") else None


def _without_quantifiers(gold: str, answer: str) -> tuple[str, str]:
    """Drop a closing "for all x". The answer may leave out a set of numbers, but may not narrow the claim to one."""
    (gold_equation, gold_domain), (equation, domain) = _split_quantifier(gold), _split_quantifier(answer)
    if domain == gold_domain or (domain is None and gold_domain in _DOMAIN_OF.values()):
        return gold_equation, equation
    return (gold_equation, equation) if (gold_domain, domain) == (None, "reals") else (gold, answer)


def _split_quantifier(text: str) -> tuple[str, str | None]:
    """Return the text without its closing quantifier, and the quantifier's domain if it names one."""
    if not (quantifier := _QUANTIFIER.search(text)):
        return text, None
    equation = unwrap(text[: quantifier.start()].rstrip(" ,;"))
    scope = re.sub(r"\\text|[{} ]", "", text[quantifier.end() :])
    if "(" in quantifier[0]:
        scope = scope.removesuffix(")")
    if "=" not in equation or not balanced(equation) or not (variables := _RANGE.match(scope)):
        return text, None
    domain = (variables["kind"] or "") + scope[variables.end() :]
    return equation, _DOMAIN_OF.get(domain, scope) if domain else None
