"""Normalise how an answer is typeset, without changing its meaning."""

import re
import unicodedata
from typing import Any

from reasoning_grpo.verifier import Contract
from reasoning_grpo.verifier.spelling import respell

MINUS_SIGNS = "\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d"
KEEP = "\uffff"  # follows a word that may not be dropped. It is no character, so no unit or algebra has it.
_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys(MINUS_SIGNS, "-"),
        **dict.fromkeys("×·⋅", r"\cdot "),
        **dict.fromkeys("⟨", "("),
        **dict.fromkeys("⟩", ")"),
        "÷": "/",
        "\N{PRIME}": "'",
        "π": r"\pi ",
        "∞": r"\infty ",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "±": r"\pm ",
        "\N{UNION}": r"\cup ",
        "∈": r"\in ",
        "∅": r"\{\}",
    }
)
_ARGUMENT = r"\s*(\d|[a-zA-Z]|\\(?!sqrt|frac|text)[a-z]++|\{(?:[^{}]|\{[^{}]*\})*+\})"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\", r"\\\\ "),  # a matrix's row break, kept apart from what follows
        (r"\\(?:left|right|displaystyle|textstyle|[bB]igg?[lr]?)(?![a-zA-Z])", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{", r"\\text{"),
        (r",\\!\s*|\{,\}", ","),
        (r"\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|\\text\{\s*\}", " "),
        (r"\\pounds", "£"),
        (r"\\euro", "€"),
        (r"\\text\{\s*(\\[$%]|[€£¥₹]|\^\\circ)\s*\}", r"\1"),
        (r"[(\[]\s*\\begin\{(?:matrix|array\}\{[lcr]+)\}", r"\\begin{pmatrix}"),
        (r"\\end\{(?:matrix|array)\}\s*[)\]]", r"\\end{pmatrix}"),
        (r"\\(?:emptyset|varnothing)", r"\\{\\}"),
        (r"\\mathbb\{R\}", r"(-\\infty,\\infty)"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\times", r"\\cdot "),
        (r"\\leq?(?:slant)?(?![a-zA-Z])|<=", r"\\le "),
        (r"\\geq?(?:slant)?(?![a-zA-Z])|>=", r"\\ge "),
        (r"\\neq(?![a-zA-Z])|(?<!\d)!=", r"\\ne "),
        (r"\^\{\s*\\circ\s*\}|\\degree", r"^\\circ "),
        (r"√\s*(\d+|[a-zA-Z])", r"\\sqrt{\1}"),
        (r"(?:√|\\?sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt\s*(\[\d+\])?\s*(\d)", r"\\sqrt\1{\2}"),
        (r"\\operatorname\{([a-z]+)\}", r"\\\1 "),
        (r"\^\{?\\prime\}?", "'"),
        (r"(?<=\d)\.(?=/)", ""),  # as Python writes a float
        (r"(?<![\\$])\$([^$]*[^$\\\d ][^$\\]*|[\d.,]+)\$(?![\d$])", r" \1 "),  # mathematics among words
        # A unit in brackets.
        (r"(?<=\d) \(((?:[ckm]m|kg|ft|ml|lb|oz|\w[aeiou]\w|[a-z]{4,})(?: [a-z]+){0,3})\)$", r" \\text{\1}"),
        (r"\^(\d) (?=\d)", r"^{\1} "),
        (r"\\log_(\d)", r"\\log_{\1}"),
        (r"\s+", " "),
    ]
]
_REWRITES_OF_CONTRACT_5: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:bar|overline)(?: (\w)|(?=\{))", lambda match: r"\overline" + (f"{{{match[1]}}}" if match[1] else "")),
        (r"\\wide(hat|tilde)\b", r"\\\1"),
        (r"\\overrightarrow\b", r"\\vec"),
        (r"\\ell(?![a-zA-Z])", " l"),
        (r"\\not ?=", r"\\ne "),
        (r"\\not ?\\in\b", r"\\notin"),
        (r"^(\w\([a-z, ]+\)) ?\\equiv(?![a-zA-Z]|.*mod)", r"\1="),
        # The dots stay with their neighbours, since the members of a list may be in any order.
        (
            r",? ?(?:\\(?:[lc]?dots[bc]?|hdots|mathellipsis|unicodeellipsis|unicodecdots)(?![a-zA-Z])|\.{3}) ?,?",
            r" \\ldots ",
        ),
        (r"\\text\{ ?或者? ?\}|或者?", " or "),
        (r"\\text\{ ?和 ?\}|和", " and "),
        (r"\\textcircled ?\{ ?([1-9]) ?\}", lambda match: chr(ord("①") + int(match[1]) - 1)),
        # The capital of a word, which is no variable.
        (r"(?<![\\\w])[A-Z](?=[a-z]+ [A-Za-z]{2}|(?=[a-z]*[aeiou])[a-z]{3})", lambda match: match[0].lower()),
        # An option's letter, unless it may be an initial, as in E. coli.
        (r"^([A-H])\. ?+(?![A-Z]\b|[A-Za-z]+$|\\text\{ ?[A-Za-z]+\}$)(?=.)", r"(\1) "),
        (r" +", " "),
    ]
]
_PLAIN_NUMBER = re.compile(r"-?(?:(?:\\\$)?[0-9,]*\.?[0-9]+|\\frac\{[0-9]+\}\{[0-9]+\})(?: \\text\{ [a-z]{2,}\})?")
_SHORT_FRACTION = re.compile(rf"\\frac{_ARGUMENT}{_ARGUMENT}")
_TEXT = re.compile(r"\\text\{([^{}]*)\}")
_SINGLE_INDEX = re.compile(r"(?<=[_^])\{(\w)\}(?!\d)")
_IDLE_SPACE = re.compile(r"(?<![\d.,]) | (?![\d.])")
_WRAPPER = re.compile(r"(?:\\boxed ?|\\text)?\{(.*)\}|\$+([^$]*)\$+|\\[(\[](.*)\\[)\]]|\*\*(.*)\*\*|(.*[^.])\.")


def normalise(text: str, contract: Contract) -> str:
    """Rewrite an answer in canonical LaTeX."""
    if _PLAIN_NUMBER.fullmatch(text):  # the common case, which needs no rewrite
        return text
    if contract.respells:
        text = respell(text)
    text = unicodedata.normalize("NFC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        if pattern.search(text):  # much cheaper than a substitution that finds nothing
            text = pattern.sub(replacement, text)
    text = _SHORT_FRACTION.sub(lambda match: r"\frac" + "".join(map(_braced, match.groups())), text)
    text = unwrap(text)
    for pattern, replacement in _REWRITES_OF_CONTRACT_5 if contract.knows_words else []:
        text = pattern.sub(replacement, text).strip()
    return text


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


def as_written(text: str) -> str:
    """Prepare a normalised answer for literal comparison: drop idle spaces and braces, and lower-case its words."""
    text = _TEXT.sub(lambda match: re.sub(r"[A-Za-z]{2,}", lambda word: word[0].casefold(), f" {match[1]} "), text)
    text = " ".join(text.replace(KEEP, "").split())
    return _IDLE_SPACE.sub("", _SINGLE_INDEX.sub(r"\1", text))


def unwrap(text: str) -> str:
    """Remove what merely encloses the whole answer: a box, braces, dollar signs, a full stop."""
    text = text.strip()
    while (match := _WRAPPER.fullmatch(text)) and balanced(inside := match[match.lastindex or 0]):
        text = inside.strip()
    return text


def balanced(text: str, openers: str = "{", closers: str = "}") -> bool:
    depth = 0
    for character in text:
        depth += (character in openers) - (character in closers)
        if depth < 0:
            return False
    return depth == 0
