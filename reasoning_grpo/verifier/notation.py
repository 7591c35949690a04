"""Bringing the many ways to typeset an answer to one, without changing what it says."""

import re
import unicodedata

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–", "-"),
        **dict.fromkeys("×·⋅", r"\cdot "),
        **dict.fromkeys("⟨", "("),
        **dict.fromkeys("⟩", ")"),
        "÷": "/",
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
_ARGUMENT = r"\s*(\d|[a-zA-Z]|\{[^{}]*\})"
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
        (r"\\sqrt\s*(\d)", r"\\sqrt{\1}"),
        (r"\\log_(\d)", r"\\log_{\1}"),
        (r"\s+", " "),
    ]
]
_BARE_NUMBER = re.compile(r"-?[0-9,]*\.?[0-9]+")
_SHORT_FRACTION = re.compile(rf"\\frac{_ARGUMENT}{_ARGUMENT}")
_WRAPPER = re.compile(r"(?:\\boxed ?|\\text)?\{(.*)\}|\$+([^$]*)\$+|\\[(\[](.*)\\[)\]]|\*\*(.*)\*\*|(.*[^.])\.")


def normalise(text: str) -> str:
    if _BARE_NUMBER.fullmatch(text):  # as most answers are
        return text
    text = unicodedata.normalize("NFC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        if pattern.search(text):  # much cheaper than a substitution that finds nothing
            text = pattern.sub(replacement, text)
    text = _SHORT_FRACTION.sub(lambda match: r"\frac" + "".join(f"{{{a.strip('{}')}}}" for a in match.groups()), text)
    return unwrap(text)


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
