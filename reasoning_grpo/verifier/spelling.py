"""Rewrite equivalent spellings of the same mathematics. Grading contract 3 runs this before notation.py."""

import re
import unicodedata

from reasoning_grpo.verifier.symbols import one_spelling, scripts_and_fractions

_END = r"(?![A-Za-z])"
_GROUP = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+"
_FONT = r"text(?:bf|it|rm|sf|tt|up|md|sl|normal)?|math(?:rm|bf|it|sf|tt|normal)|boldsymbol|bm|pmb|emph|[mh]box"
_SIZES = "tiny|scriptsize|footnotesize|small|normalsize|[lL]arge|LARGE|[hH]uge|scriptstyle|scriptscriptstyle"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:left|right)\s*\.", ""),
        (rf"\\(?:{_SIZES}|(?:no)?limits|middle){_END}|\\color\s*\{{\w+\}}", " "),
        (r"\\textcolor\s*\{\w+\}", r"\\text"),
        (rf"\\(?:(?:thin|med|thick|en)space{_END}|hspace\*?\{{[^{{}}]*\}})|(?<!\\)\\>", " "),
        (rf"\\[dt]binom{_END}", r"\\binom"),
        (rf"\\(?:mathbb|Bbb)\s*(?:\{{\s*([A-Z])\s*\}}|([A-Z]){_END})", r"\\mathbb{\1\2}"),
        (r"∛\s*(\d+|[a-zA-Z]|\([^()]*\))", r"\\sqrt[3]{\1}"),
        (r"∜\s*(\d+|[a-zA-Z]|\([^()]*\))", r"\\sqrt[4]{\1}"),
        # Spaces around a script and around braces mean nothing.
        (r"(?<!\\)\s+(?=[_^{}])|(?<=[_^{])\s+", ""),
        (rf"\{{\\(?:rm|bf|it|sf|tt){_END}\s*({_GROUP})\}}", r"{\\text{\1}}"),
        (rf"^\s*\\(?:rm|bf|it|sf|tt){_END}", ""),
        (rf"\\(?:{_FONT})(?=\{{)", r"\\text"),
        (rf"\\(?:{_FONT})\s+(\w){_END}", r"\\text{\1}"),
        (r"(?<![\\A-Za-z_^}\]])\{(\\text\{[^{}]*\})\}", r"\1"),
        # An index is a label, however it is set.
        (r"_(?:\{\\text\{(\w+)\}\}|\\text\{(\w+)\}|\{\\(min|max)\}|\\(min|max)\b)", r"_{\1\2\3\4}"),
    ]
]
_ROUND_EXPONENT = re.compile(r"(?<![fgh])\^ ?\(((?:[^()^]|\([^()]{0,40}+\)){1,40}+)\)(?! ?\^)")
_TEXT = re.compile(rf"\\text\{{({_GROUP})\}}")
_HOLDS_A_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}|[^\x00-\x7f]")
_BEFORE_A_UNIT = re.compile(r"(?:[\d})/]|\\pi|\\circ|°)(?:\s|~|\\[,;:! ])*$")
_UNIT_LETTER = re.compile(r"(?:\s|~|\\[,;:! ])*(?:/|[mglshcf](?![A-Za-z]))", re.IGNORECASE)
_INFIX = re.compile(rf"\\(over|choose){_END}")
_TAKES_AN_ARGUMENT = re.compile(r"(?:[_^}\]]|\\[A-Za-z]+)$")


def respell(text: str) -> str:
    text = one_spelling(respell_numbers(unicodedata.normalize("NFC", text)))
    for pattern, replacement in _REWRITES:
        if pattern.search(text):
            text = pattern.sub(replacement, text)
    return _as_prefix(_TEXT.sub(_without_font, text))


def respell_numbers(text: str) -> str:
    """Rewrite scripts, fractions and exponents. They decide where a number ends, so `last_number` needs this first."""
    text = scripts_and_fractions(text)
    return _ROUND_EXPONENT.sub(r"^{\1}", text) if "^" in text else text


def _without_font(match: re.Match[str]) -> str:
    """Drop a font command, except from words and units, where it tells them from a product of variables."""
    inside, before = match[1], match.string[: match.start()]
    if not inside or _HOLDS_A_WORD.search(inside) or (_BEFORE_A_UNIT.search(before) and _UNIT_LETTER.match(inside)):
        return match[0]
    if before.endswith(("^", "_")):
        return f"{{{inside}}}"
    return f" {inside}" if before[-1:].isalpha() else inside


def _as_prefix(text: str) -> str:
    r"""Rewrite {a \over b} as \frac{a}{b}, and {n \choose k} as \binom{n}{k}."""
    while match := _INFIX.search(text):
        start = match.start() - _reach(text[: match.start()][::-1], opener="}", closer="{")
        stop = match.end() + _reach(text[match.end() :], opener="{", closer="}")
        command = r"\frac" if match[1] == "over" else r"\binom"
        rewritten = f"{command}{{{text[start : match.start()].strip()}}}{{{text[match.end() : stop].strip()}}}"
        if start and stop < len(text) and not _TAKES_AN_ARGUMENT.search(text[: start - 1]):
            start, stop = start - 1, stop + 1  # with its braces, the half of 2{1 \over 2} would be a factor
        text = text[:start] + rewritten + text[stop:]
    return text


def _reach(text: str, opener: str, closer: str) -> int:
    """Count the characters before the first unmatched closing brace."""
    depth = 0
    for place, character in enumerate(text):
        depth += (character == opener) - (character == closer)
        if depth < 0:
            return place
    return len(text)
