"""Single expressions, through math-verify. This can hang or exhaust memory, so only workers run it."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

from reasoning_grpo.verifier.plain import exact_number

# The parser would drop a number's base, merge numbers that stand side by side, and make words variables.
_NOT_ALGEBRA = re.compile(r"\\text|\d_|\d \d|%")
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) ?(\\frac\{\d+\}\{\d+\})")
_DECIMAL = re.compile(r"\d*\.\d+")


class _Parser(_Latex2Sympy):
    """math-verify's parser reads any two numbers side by side as a mixed number, so that 2(3) is 5."""

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        if i + 1 < len(arr) and isinstance(factor := self.convert_postfix(arr[i]), sympy.Integer):
            return factor * self.convert_postfix_list(arr, i + 1)
        return super().convert_postfix_list(arr, i)


def same_expression(gold: str, answer: str) -> bool:
    first, second = _parse(gold), _parse(answer)
    if first is None or second is None:
        return bool(_NOT_ALGEBRA.search(gold)) and _squeezed(gold) == _squeezed(answer)
    if first == second:
        return True
    if not math_verify.verify(first, second, timeout_seconds=None, raise_on_error=True):
        return False
    # math-verify rounds, and ignores the case of a variable.
    return (first - second).equals(0) is True


def same_equation(gold_sides: Sequence[str], sides: Sequence[str], solved: bool) -> bool:
    """Whether one equation is a multiple of the other. 2x = 10 is no answer for a solved x = 5."""
    gold_left, gold_right, left, right = parsed = [_parse(side) for side in (*gold_sides, *sides)]
    if any(side is None for side in parsed) or len((gold_left - gold_right).free_symbols) < 1 + solved:
        return False
    ratio = sympy.simplify((left - right) / (gold_left - gold_right))
    return bool(ratio.is_number and ratio.is_finite and ratio.is_nonzero)


def _parse(text: str) -> Any:
    """The exact value, or None for anything that is not one defined expression."""
    if (number := exact_number(text)) is not None:
        return sympy.Rational(number)
    text = re.sub(r"\\text\{ ?([ei]) ?\}", r"\1", text)
    if _NOT_ALGEBRA.search(text):
        return None
    text = _MIXED_NUMBER.sub(r"(\1+\2)", text)
    text = _DECIMAL.sub(_as_fraction, text)
    try:
        parsed = _Parser(config=ConversionConfig(lowercase_symbols=False)).parse(text)
    except MemoryError:
        raise
    except Exception:  # the parser reports bad syntax as a bare Exception
        return None
    if not isinstance(parsed, sympy.Expr) or parsed.is_Matrix:
        return None
    value = parsed.xreplace({symbol: sympy.I for symbol in parsed.free_symbols if symbol.name == "i"}).doit()
    if value.has(sympy.log):  # math-verify takes log(8)/log(2) for something other than 3
        value = sympy.simplify(value)
    return None if value.has(sympy.nan, sympy.zoo) else value


def _as_fraction(decimal: re.Match[str]) -> str:
    """As a float it would be rounded."""
    value = Fraction(decimal[0])
    return rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"


def _squeezed(text: str) -> str:
    """Without the case, spaces and braces that carry no meaning."""
    text = re.sub(r"(?:\\text|(?<=_))\{([^{}]*)\}", r"\1", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text).casefold()
