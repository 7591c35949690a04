"""Compare multiple-choice answers, which may give an option's letter, its value or both."""

import re
import unicodedata
from typing import NamedTuple

from reasoning_grpo.verifier.notation import KEEP, balanced, unwrap

_LETTER = "(?P<letter>[A-Ha-h])"
_IN_BRACKETS = re.compile(rf"(?P<text>\\text\{{ ?)?\(?{_LETTER}\)(?:[.:] | ?)(?P<value>.+)")
_PUNCTUATED = re.compile(r"(?P<text>\\text\{ ?)?(?P<letter>[A-H])(?:\. ?+|: )(?![A-Z]\b)(?P<value>[^=]+)")
_TRAILING = re.compile(r"(?P<value>.*(?:[\d})%]|\\pi|\\circ)) ?\((?P<letter>[A-H])\)")
_LETTER_ALONE = re.compile(rf"\(?{_LETTER}\)?")
_LABEL = re.compile(r"(?<![\w}^])\(([A-H])\)")
_ODD_LABEL = re.compile(r"[(\[]?[A-Za-z][)\]]? ?\d")
# How a value can begin. After a small letter, a bracket or a variable is more likely a factor, as in (a)(b+c).
_NUMBER_START = re.compile(r"-? ?(?:\.?\d|\\(?:frac|sqrt|text|pi|\$))")
_NO_VALUE_START = re.compile(
    r"[\^_',;:=+*/!?<>&)\]}]|\\(?:cdot|div|cup|cap|[lgn]e|in|to|approx|vee|lor|wedge|land)(?![A-Za-z])"
    r"|(?:\\text\{ ?)?\(?(?i:or|and|nor|is|isn|was|but|if|unless|maybe|perhaps|possibly)(?![A-Za-z])"
)
# Such a value names a second option, or takes the choice back.
_HEDGE = re.compile(r"(?:(?<![A-Za-z])\(|[,;] (?=.\) ))[A-Ha-h]\)|\b(?:or|and)\W+[A-Ha-h]\b|\b(?i:wrong|incorrect)\b")
_FOREIGN_HEDGE = re.compile(
    r"\b(?:falsch|nicht|keine?|oder|faux|fausse|pas|ou|no es|incorrect[aeo]|fals[ao]|errad[ao]|nao|sbagliat[ao]|non e"
    r"|oppure|niet|fout|onjuist|salah|bukan|atau|yanlis|degil|veya|nie|lub|inte|ikke|eller)\b",
    re.IGNORECASE,
)
_CAPITALS = re.compile(r"(?<![A-Za-z\\])(?<!\\circ )[A-H]++(?![A-Za-z])")  # the C of 20°C is no option
_SEPARATOR = r"(?:[,; ]|\\text\{ ?and ?\}|\band\b)"
_LETTERS = re.compile(rf"(?:(?:[A-H]|\([A-H]\)){_SEPARATOR}*+){{2,}}")
_ITEMS = re.compile(rf"(?:(?:[①-⑨]|\([1-9]\)){_SEPARATOR}*+)+")
_ONLY_ITEMS = re.compile(r"[①-⑨]|\) ?\(")  # (1), (4) may also be a list of two numbers


class Choice(NamedTuple):
    letter: str | None
    value: str | None
    # The letter may be no option, but a unit or a name, as in "5 (A)" or "B: 7". Alone, it then answers nothing.
    is_doubtful: bool = False


def compare_choices(gold: str, answer: str) -> bool | tuple[str, str]:
    """Return the verdict if the letters decide it, or else the two values that are left to compare."""
    gold_choice, choice = _split_choice(gold, beside=answer), _split_choice(answer, beside=gold)
    if not any(side.letter and side.value for side in (gold_choice, choice)):
        # The algebra would multiply a letter by its value, so that "(E) 0, 1" would equal "(C) 0, 1".
        gold_labels, labels = set(_LABEL.findall(gold)), set(_LABEL.findall(answer))
        return False if gold_labels and labels and gold_labels != labels else (gold, answer)
    if gold_choice.letter and choice.letter:
        if gold_choice.letter != choice.letter:
            return False
        if gold_choice.value is None or choice.value is None:
            return not gold_choice.is_doubtful
    elif _is_variable(gold_choice.letter, answer) or _is_variable(choice.letter, gold):
        return gold, answer
    elif gold_choice.letter and _ODD_LABEL.match(answer) and not _ODD_LABEL.match(gold_choice.value or ""):
        return False  # as a product, "[E] 0" would equal the value of "(C) 0"
    return gold_choice.value or gold, choice.value or answer


def compare_selections(gold: str, answer: str) -> bool | None:
    """Compare answers that select several options, such as ACD or (1)(4). Return None for any others."""
    if any(_ITEMS.fullmatch(text) and _ONLY_ITEMS.search(text) for text in (gold, answer)):
        return _items(gold) == _items(answer)
    if _LETTERS.fullmatch(gold) and _LETTERS.fullmatch(answer):
        gold_letters, letters = re.findall("[A-H]", gold), re.findall("[A-H]", answer)
        if gold_letters == letters == sorted(set(letters)):  # in another order, they may be a ranking or an angle
            return True
    return None


def may_take_back(gold: str, answer: str) -> bool:
    """Test whether words that the verifier cannot read follow an option's letter, with no value to check them."""
    text = answer.replace(KEEP, "")
    return bool(_LETTER_ALONE.fullmatch(gold) and (not text.isascii() or _FOREIGN_HEDGE.search(text)))


def _items(text: str) -> list[int]:
    return sorted(map(unicodedata.digit, re.findall("[①-⑨1-9]", text))) if _ITEMS.fullmatch(text) else []


def _split_choice(text: str, beside: str) -> Choice:
    if alone := _LETTER_ALONE.fullmatch(text):
        is_value = text.islower() and re.search("[A-H]", beside)  # beside "(B) e", the e is no option
        return Choice(None, text) if is_value else Choice(alone["letter"], None)
    for pattern in (_IN_BRACKETS, _PUNCTUATED, _TRAILING):
        if match := pattern.fullmatch(text):
            letter = match["letter"]
            value = unwrap((match.groupdict().get("text") or "") + match["value"])
            if _is_value(value, beside) and (letter.isupper() or _NUMBER_START.match(value)):
                return Choice(letter, value, is_doubtful=pattern is not _IN_BRACKETS or letter.islower())
    return Choice(None, text)


def _is_value(text: str, beside: str) -> bool:
    if not text or not balanced(text) or _NO_VALUE_START.match(text) or _HEDGE.search(text):
        return False
    # Capitals may be more options where no value is there to check them, as in "(B) CD", or factors, as in (A)(B+C).
    return not (_CAPITALS.search(text) and (_LETTER_ALONE.fullmatch(beside) or text.startswith("(")))


def _is_variable(letter: str | None, text: str) -> bool:
    """Test whether the other answer computes with this letter, as 2A does beside 2(A)."""
    return bool(letter and re.search(rf"(?<![A-Za-z\\])(?<!\\circ ){letter}(?![a-z])", text))
