"""Compare answers without algebra: numbers as exact rationals, and words as words."""

import re
from fractions import Fraction

from reasoning_grpo.verifier.notation import as_written
from reasoning_grpo.verifier.units import split_unit

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?P<digits>{_UNSIGNED.replace(" ", "[ ]")})
        (?: [eE](?P<exponent>[-+]?\d{{1,3}}) | \ ?(?:\\cdot|[x*])\ ?10\^\{{?(?P<power>[-+]?\d{{1,3}})\}}? )?
      | (?P<start>\d*\.(?P<places>\d*))\\(?:overline|bar)\{{(?P<period>\d+)\}}
      | (?:(?P<whole>\d+)\ ?(?=\\frac\{{\d)|(?P<spaced_whole>\d+)\ (?=\d))?
        (?: \\frac\{{\ ?(?P<top>-?\d+)\ ?\}}\{{\ ?(?P<bottom>-?\d+)\ ?\}} | (?P<left>\d+)\ ?/\ ?(?P<right>\d+) )
    )""",
    re.VERBOSE,
)
_WORDS = re.compile(r"[^\W\d_](?:[^\W\d_]|[ '’])+")
_CHOICE = re.compile(r"\(?([A-Za-z])\)?")
_CLOCK = re.compile(r"0?(\d?\d:\d\d)([ap])\.?m\.?", re.IGNORECASE)
_ZERO = r"-?(?:0+\.?0*|\.0+)"
_WRITTEN_ZERO = re.compile(
    rf"(?:/|\\div)(?:{_ZERO}(?![\d.!^]|\\overline|\\bar)|[({{]{_ZERO}[)}}](?![!^]))"
    rf"|\\frac\{{(?:[^{{}}]|\{{[^{{}}]*\}})*+\}}\{{{_ZERO}\}}"
)
_THOUSANDS_IN_A_FRACTION = re.compile(r"(?<=\{)-?[1-9]\d{0,2}(?:,\d{3})+(?=\})|(?<=/)[1-9]\d{0,2}(?:,\d{3})+$")


def exact_number(text: str) -> Fraction | None:
    if "\\frac" in text or "/" in text:
        text = _THOUSANDS_IN_A_FRACTION.sub(lambda number: number[0].replace(",", ""), text)
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    if match["digits"]:
        units, _, decimals = match["digits"].replace(",", "").replace(" ", "").partition(".")
        shift = int(match["exponent"] or match["power"] or 0) - len(decimals)
        value = Fraction(int(units + decimals) * 10 ** max(shift, 0), 10 ** max(-shift, 0))
    elif match["period"]:
        nines = (10 ** len(match["period"]) - 1) * 10 ** len(match["places"])
        value = Fraction(f"0{match['start']}") + Fraction(int(match["period"]), nines)
    elif denominator := int(match["bottom"] or match["right"]):
        whole = int(match["whole"] or match["spaced_whole"] or 0)
        value = whole + Fraction(int(match["top"] or match["left"]), denominator)
    else:
        return None
    return -value if match["sign"] == "-" else value


def compare_plain(gold: str, answer: str) -> bool | None:
    """Return whether two normalised answers agree, or None if it takes algebra to tell."""
    if not gold.strip("?. ") or not answer:
        return False
    if not (gold.isdecimal() and answer.isdecimal()) and (agree := _compare_as_written(gold, answer)) is not None:
        return agree
    (gold, gold_unit), (answer, answer_unit) = split_unit(gold), split_unit(answer)
    gold_number, number = exact_number(gold), exact_number(answer)
    if gold_number is not None and number is not None:
        return gold_number == number and units_agree(gold_unit, answer_unit)
    if (gold_choice := _CHOICE.fullmatch(gold)) and (choice := _CHOICE.fullmatch(answer)):
        return gold_choice[1] == choice[1]
    # As algebra, "Amy" and "mAy" would be the same product of three variables.
    if _WORDS.fullmatch(gold) and _WORDS.fullmatch(answer):
        return gold.casefold() == answer.casefold()
    return None


def _compare_as_written(gold: str, answer: str) -> bool | None:
    gold, answer = as_written(gold), as_written(answer)
    if gold == answer:
        return not _WRITTEN_ZERO.search(gold)
    if (gold_time := _CLOCK.fullmatch(gold.casefold())) and (time := _CLOCK.fullmatch(answer.casefold())):
        return gold_time.groups() == time.groups()
    return None


def units_agree(first: str | None, second: str | None) -> bool:
    return first is None or second is None or first == second
