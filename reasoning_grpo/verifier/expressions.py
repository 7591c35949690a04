"""Compare single expressions with math-verify. This can hang or exhaust memory, so only workers run it."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

from reasoning_grpo.verifier.fast_path import compare_plain, exact_number
from reasoning_grpo.verifier.notation import balanced

GREEK = "alpha beta gamma delta epsilon eta theta kappa lambda mu nu xi rho sigma tau phi varphi chi psi omega"
_TRIGONOMETRIC = "sin cos tan cot sec csc"
_FUNCTIONS = f"{_TRIGONOMETRIC} arcsin arccos arctan sinh cosh tanh log ln exp"
_OPERATORS = "frac sqrt binom cdot div pi infty lfloor rfloor lceil rceil"
# All the notation that is given to the algebra. The parser would silently evaluate or drop much else.
_TOKEN = re.compile(
    rf"""(?P<known>\\log_|\\(?:{"|".join([*_FUNCTIONS.split(), *_OPERATORS.split()])})(?![A-Za-z])|[-+*/^!()\[\]{{}}| ])
    | (?P<number>(?:\d++(?:\.\d++)?|\.\d++)(?!\.|\ [\d.]))
    | (?P<variable>(?:[A-Za-z]|\\(?:{"|".join(GREEK.split())})(?![A-Za-z]))(?:_(?:\w|\{{[\w\\+-]+\}}))?)""",
    re.VERBOSE | re.ASCII,
)
# Known signs that mean something else together: a derivative, a function's value, arithmetic on infinity,
# 0^0, a double factorial or power, and words.
_NOT_ALGEBRA = re.compile(
    r"(?<![A-Za-z\\])d(?:\^.{1,3}?)? ?[\w\\]*\}?[{/] ?d ?[A-Za-z\\]"
    r"|(?<![A-Za-z\\])[fgh](?:\^\{-1\})? ?\("
    rf"|(?:(?<![A-Za-z\\])[A-Za-z]|\\(?:{'|'.join(GREEK.split())}))\([^()+-]*\)"
    r"|[^-+ ] ?[-+]? ?\\infty|\\infty ?\S|(?<![\w.])0\^\{?0(?![\d.])|!!|\^\w\^|(?<![A-Za-z\\])[A-Za-z]{5}"
)
_DEGREES = re.compile(rf"(\\(?:{'|'.join(_TRIGONOMETRIC.split())})(?:\^\{{?\d\}}?)? ?[({{]? ?)(-?[\d.]+) ?\^\\circ ?")
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) ?(\\frac\{\d+\}\{\d+\})")


class _Parser(_Latex2Sympy):
    """Fix math-verify's parser, which reads any two adjacent numbers as a mixed number, so that 2(3) is 5."""

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        if i + 1 < len(arr) and isinstance(factor := self.convert_postfix(arr[i]), sympy.Integer):
            return factor * self.convert_postfix_list(arr, i + 1)
        return super().convert_postfix_list(arr, i)


def same_expression(gold: str, answer: str) -> bool:
    first, second = exact_value(gold), exact_value(answer)
    if first is None or second is None:
        return compare_plain(gold, answer) is True
    if first == second:
        return True
    if not math_verify.verify(first, second, timeout_seconds=None, raise_on_error=True):
        return False
    # math-verify rounds, and ignores the case of a variable.
    return (first - second).equals(0) is True


def same_equation(gold_sides: Sequence[str], sides: Sequence[str], solved: bool) -> bool:
    """Check that one equation is a multiple of the other. 2x = 10 does not match the solved form x = 5."""
    gold_left, gold_right, left, right = parsed = [exact_value(side) for side in (*gold_sides, *sides)]
    if any(side is None for side in parsed) or len((gold_left - gold_right).free_symbols) < 1 + solved:
        return False
    ratio = sympy.simplify((left - right) / (gold_left - gold_right))
    return bool(ratio.is_number and ratio.is_finite and ratio.is_nonzero)


def exact_value(text: str) -> Any:
    """Return the exact value, or None for anything that is not one defined expression."""
    if (number := exact_number(text)) is not None:
        return sympy.Rational(number)
    text = re.sub(r"\\text\{ ?([ei]) ?\}", r"\1", text)
    text = _DEGREES.sub(r"\1(\\frac{\2\\pi}{180})", _MIXED_NUMBER.sub(r"(\1+\2)", text))
    if (known := _in_known_notation(text)) is None:
        return None
    try:
        parsed = _Parser(config=ConversionConfig(lowercase_symbols=False)).parse(known)
    except MemoryError:
        raise
    except Exception:  # the parser reports bad syntax as a bare Exception
        return None
    if not isinstance(parsed, sympy.Expr) or parsed.is_Matrix:
        return None
    value = parsed.xreplace({symbol: sympy.I for symbol in parsed.free_symbols if symbol.name == "i"})
    value = value.replace(_is_odd_root_of_a_negative, lambda root: -((-root.base) ** root.exp)).doit()
    if value.has(sympy.log):  # math-verify takes log(8)/log(2) for something other than 3
        value = sympy.simplify(value)
    return None if value.has(sympy.nan, sympy.zoo) else value


def _in_known_notation(text: str) -> str | None:
    """Rewrite an expression for the parser, or return None if it has notation that the parser would misread.

    Decimals become exact fractions. Variables are renamed, since the parser gives some letters a special meaning.
    """
    tokens = list(_TOKEN.finditer(text))
    if "".join(token[0] for token in tokens) != text or _NOT_ALGEBRA.search(text) or not balanced(text, "([{", ")]}"):
        return None
    parts = []
    for token in tokens:
        if token["variable"] and token[0] not in ("e", "i"):
            name = re.sub("[{}]", "", token[0])
            parts.append(f"{{x_{{{int.from_bytes(name.encode())}}}}}")
        elif token["number"] and "." in token[0]:
            value = Fraction(token[0])
            parts.append(rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}")
        else:
            parts.append(f"{{{token[0]}}}" if token[0] in ("e", "i", r"\pi") else token[0])
    return "0+" + "".join(parts)  # braces around the whole would be read as a set


def _is_odd_root_of_a_negative(part: Any) -> bool:
    """Detect a root such as (-8)^(1/3), for which SymPy would take the complex value."""
    return bool(
        part.is_Pow
        and part.base.doit().is_negative
        and (odd := part.exp.doit()).is_Rational
        and odd.p % 2 == odd.q % 2 == 1
    )
