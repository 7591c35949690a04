"""Decide which words beside a value may be dropped: only those of words.toml, which are known to leave it alone."""

import re
import tomllib
from functools import lru_cache
from pathlib import Path

from reasoning_grpo.verifier.notation import KEEP
from reasoning_grpo.verifier.units import UNIT_NAMES, looks_like_a_word

_LISTS = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
_ENGLISH_OF = {word: english for english, words in _LISTS["translations"].items() for word in words.split()}
_SINGULARS = {*_LISTS["english"].split(), *_LISTS["translations"], *UNIT_NAMES}
_PLURALS = {
    plural
    for word in _SINGULARS
    for plural in (f"{word}s", re.sub(r"(?<=[hosx])$", "es", word), re.sub("y$", "ies", word))
}
_AFTER_A_VALUE = _SINGULARS | _PLURALS | {"or", "and"}  # these two make a list, and are never dropped
_BEFORE_A_VALUE = _AFTER_A_VALUE | set(_LISTS["names"].split())

_END_OF_VALUE = r"(?:(?<=[\d})!])|(?<=\\pi))"
_PHRASE = re.compile(rf"{_END_OF_VALUE}(?:(?P<text>(?:[ /]*+\\text\{{[^\d{{}}\\^]*+\}})++)|(?:[^\W\d_]|[ /])++)")
_IN_BRACKETS = re.compile(
    rf"{_END_OF_VALUE} ?(?:\\text\{{ ?\(([^(){{}}]+)\) ?\}}|\(\\text\{{([^(){{}}]+)\}}\)|\(([^ -~]+)\))$"
)
_NAME = re.compile(r"(?<=\\text\{) ?([A-Za-z]+)(?= ?\} ?(?:=|\\in\b))")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_](?:\.?[^\W\d_])*+")
_FOREIGN_WORD = re.compile("|".join(sorted(_ENGLISH_OF, key=len, reverse=True)))
# Alone, these may be a power or a million.
_IN_DOUBT = re.compile(r"\b(?:(?i:square|sq|cubic)(?=[ .}]*$)|MM\b)")


def keep_unknown_words(text: str) -> str:
    """Put known units into English, and mark every other word beside a value, so that it must match as written."""
    if "(" in text:
        text = _IN_BRACKETS.sub(lambda unit: rf" \text{{ {unit[unit.lastindex or 0]}}}", text)
    text = _PHRASE.sub(lambda match: _checked_phrase(match[0], is_bare=not match["text"]), text)
    return _NAME.sub(lambda name: name[0] if name[1].casefold() in _BEFORE_A_VALUE else name[0] + KEEP, text)


@lru_cache(2**12)
def _checked_phrase(phrase: str, is_bare: bool) -> str:
    if is_bare and _are_variables(phrase):
        return phrase
    english = _WORD.sub(_in_english, phrase)
    if english != phrase and is_bare:  # or the m of 36米 would be a variable
        english = _WORD.sub(r"\\text{ \g<0>}", english)
    return _IN_DOUBT.sub(rf"\g<0>{KEEP}", _WORD.sub(_marked_if_unknown, english))


def _are_variables(letters: str) -> bool:
    first = next(iter(_WORD.findall(letters)), "").casefold()
    is_unit = len(first) > 1 and (first in UNIT_NAMES or first.removesuffix("s") in UNIT_NAMES)
    return first.isascii() and not is_unit and not (letters.startswith(" ") and looks_like_a_word(first))


def _in_english(match: re.Match[str]) -> str:
    """Translate a word. Chinese and Japanese have no spaces, so there it may be several, which must all be known."""
    word = match[0].casefold()
    parts = _FOREIGN_WORD.findall(word) if word >= "\N{HIRAGANA LETTER SMALL A}" else [word]
    if "".join(parts) != word or not all(part in _ENGLISH_OF for part in parts):
        return match[0]
    return " ".join(dict.fromkeys(_ENGLISH_OF[part] for part in parts))


def _marked_if_unknown(word: re.Match[str]) -> str:
    return word[0] if word[0].replace(".", "").casefold() in _AFTER_A_VALUE else word[0] + KEEP
