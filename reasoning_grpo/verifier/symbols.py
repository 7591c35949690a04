"""Give each symbol one spelling, from the tables of Unicode and of latex2mathml."""

import re
import unicodedata
from functools import cache
from itertools import groupby

from latex2mathml.symbols_parser import SYMBOLS

_CHARACTER_OF = {command: chr(int(code, 16)) for command, code in SYMBOLS.items() if command.startswith("\\")}
_COMMAND_OF = {character: command for command, character in reversed(_CHARACTER_OF.items())}  # the table's first
# The tables keep these apart, since they look different. They mean the same.
_SAME_MEANING = {
    **dict.fromkeys("⩽≦", "≤"),
    **dict.fromkeys("⩾≧", "≥"),
    **dict.fromkeys("\N{BULLET OPERATOR}\N{DOT OPERATOR}", "·"),
    **dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}", "/"),
    "\N{DIVIDES}": "|",
    "\N{ASTERISK OPERATOR}": "*",
    "\N{RATIO}": ":",
    "\N{IDEOGRAPHIC FULL STOP}": ".",
    "\N{IDEOGRAPHIC COMMA}": ", ",
    "\N{MASCULINE ORDINAL INDICATOR}": "°",
    "\N{DEGREE CELSIUS}": "°C",
    "\N{DEGREE FAHRENHEIT}": "°F",
    "\N{MICRO SIGN}": "\N{GREEK SMALL LETTER MU}",
    "\N{GREEK SMALL LETTER PHI}": "\N{GREEK PHI SYMBOL}",
    "\N{GREEK SMALL LETTER EPSILON}": "\N{GREEK LUNATE EPSILON SYMBOL}",
}
_KEPT = "·√∛∜°£€¥¢\N{MINUS SIGN}\N{PRIME}"  # notation.py and units.py read these as they are
_SAME_LETTER = ("<wide>", "<small>", "<noBreak>", "<font>")  # Unicode's tags for another form of a character
_OTHER_ALPHABETS = (r"\mathbb", r"\mathcal", r"\mathscr", r"\mathfrak")  # these make another symbol of a letter
_PLAIN_SIGNS = frozenset("<>|[]*:/")
_COMMAND = re.compile(r"\\\\|\\[A-Za-z]+")
_GREEK_WORD = re.compile(r"([\u0386-\u03ce]{4,})")


def one_spelling(text: str) -> str:
    if not text.isascii():
        parts = _GREEK_WORD.split(text)
        parts[::2] = ["".join(map(_spelled, part)) for part in parts[::2]]
        text = "".join(parts)
    return _COMMAND.sub(lambda command: _synonym(command[0]), text)


def scripts_and_fractions(text: str) -> str:
    """Rewrite Unicode superscripts, subscripts and fractions as LaTeX."""
    if text.isascii():
        return text
    parts = []
    for tag, characters in groupby(text, _tag):
        part = "".join(characters)
        if tag in ("<super>", "<sub>"):
            plain = unicodedata.normalize("NFKC", part).replace("\N{MINUS SIGN}", "-")
            part = f"{'^' if tag == '<super>' else '_'}{{{plain}}}"
        elif tag == "<fraction>":
            halves = (unicodedata.normalize("NFKC", fraction).split("\N{FRACTION SLASH}") for fraction in part)
            part = "".join(rf"\frac{{{top}}}{{{bottom}}}" for top, bottom in halves)
        parts.append(part)
    return "".join(parts)


@cache
def _tag(character: str) -> str:
    return "" if character in _SAME_MEANING else unicodedata.decomposition(character).partition(" ")[0]


@cache
def _spelled(character: str) -> str:
    if character.isascii() or character in _KEPT:
        return character
    if character in _SAME_MEANING:
        return "".join(map(_spelled, _SAME_MEANING[character]))
    command = _COMMAND_OF.get(character, "")
    if _tag(character) in _SAME_LETTER and not command.startswith(_OTHER_ALPHABETS):
        return _spelled(chr(int(unicodedata.decomposition(character).split()[1], 16)))
    is_latin = unicodedata.name(character, "").startswith(("LATIN", "COMBINING"))
    return f"{command} " if command and not is_latin else character


def _synonym(command: str) -> str:
    character = _CHARACTER_OF.get(command)
    if character is None or character in _KEPT or unicodedata.combining(character):
        return command
    spelling = _spelled(character).rstrip()
    if spelling in ("{", "}"):
        return f"\\{spelling}"
    return spelling if _COMMAND.match(spelling) or spelling in _PLAIN_SIGNS else command
