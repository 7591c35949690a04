"""Compare answers that have parts: lists, tuples, intervals, matrices and equations.

math-verify alone is lenient here. It takes the right side of any equation, reads tuples as sets,
and drops what it cannot parse. So it sees only the single expressions at the leaves.
"""

import re
from collections.abc import Sequence

from reasoning_grpo.verifier.expressions import GREEK, same_equation, same_expression
from reasoning_grpo.verifier.fast_path import compare_plain, exact_number, units_agree
from reasoning_grpo.verifier.notation import as_written, balanced, unwrap
from reasoning_grpo.verifier.units import alters_value, split_unit

_OPENERS, _CLOSERS = "([{", ")]}"
OR = r"\\text\{ ?or ?\}|\bor\b"
_LISTED = rf",? ?(?:{OR}|\\text\{{ ?and ?\}}|\band\b)|[,;]"
ORDER = r"<|>|\\[lgn]e\b"
_MIRRORED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", r"\ne": r"\ne"}
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}((?:(?!\\begin).)*)\\end\{\1\}")
_LETTERS = f"{GREEK} zeta iota upsilon vartheta Gamma Delta Theta Lambda Xi Sigma Phi Psi Omega"
_VARIABLE = rf"(?:[A-Za-z]|\\(?:{'|'.join(_LETTERS.split())})(?![A-Za-z]))(?:_\w|_\\[A-Za-z]+|_\{{[^{{}}]+\}})?"
_NAME = re.compile(
    rf"{_VARIABLE}(?:\([^()]*\))?|\({_VARIABLE}(?:, ?{_VARIABLE})+\)"  # x, f(2), (x, y)
    r"|(?:\\angle ?)?[A-Z]{1,3}|\\text\{ ?[A-Za-z]+ ?\}"
)


def equivalent(gold: str, answer: str) -> bool:
    gold, answer = (as_interval(_name_first(unwrap(text))) for text in (gold, answer))
    if (verdict := compare_plain(gold, answer)) is not None:
        return verdict
    (gold_kind, gold_parts), (kind, parts) = _parts(gold), _parts(answer)
    for named, (listed_kind, listed), other in ((gold, (kind, parts), answer), (answer, (gold_kind, gold_parts), gold)):
        if listed_kind == "set" and all(map(_is_named, listed)) and (spread := _as_separate_equations(named)):
            return equivalent(spread, other)
    if gold_kind == kind == "single":
        return _same_statement(gold, answer)
    if {gold_kind, kind} == {"single", "set"} and _is_named(gold if kind == "set" else answer):
        return _same_statement(gold, answer)
    if {gold_kind, kind} <= {"single", "set"} or gold_kind == kind == "union":
        names = {split_outside(part, "=")[0] for part in gold_parts if _is_named(part)}
        if len(names) > 1 and not all(map(_is_named, parts)):  # only order tells x from y
            return _same_in_order(gold_parts, parts)
        return _same_in_any_order(gold_parts, parts)
    if gold_kind == kind:
        return _same_in_order(gold_parts, parts)
    return (_is_named(gold) or _is_named(answer)) and _same_statement(gold, answer)


def _parts(text: str) -> tuple[str, list[str]]:
    """Return the kind of the outermost structure, and its parts."""
    if exact_number(split_unit(text)[0]) is not None:  # its commas group thousands
        return "single", [text]
    if matrix := _MATRIX.fullmatch(text):
        rows = [split_outside(row, "&") for row in split_outside(matrix[2], r"\\\\") if row]
        return f"matrix {[len(row) for row in rows]}", [cell for row in rows for cell in row]
    if re.search(ORDER, text) and len(parts := split_outside(text, OR)) > 1:
        return "union", parts
    if text.startswith(r"\{") and text.endswith(r"\}") and encloses(text[2:-2]):
        return "set", with_both_signs(split_outside(text[2:-2], _LISTED)) if text[2:-2].strip() else []
    if len(parts := with_both_signs(split_outside(text, _LISTED))) > 1:
        return "set", parts
    if _is_named(text):
        return "single", [text]
    if len(parts := split_outside(text, r"\\cup\b")) > 1:
        return "union", parts
    if (
        text[0] in "(["
        and text[-1] in ")]"
        and encloses(text[1:-1])
        and len(parts := split_outside(text[1:-1], ",")) > 1
    ):
        return text[0] + text[-1], parts
    if len(parts := split_outside(text, ":")) > 1:
        return "ratio or time", parts
    return "single", [text]


def _same_statement(gold: str, answer: str) -> bool:
    """Compare single values, which may be named (x = 3), worked out (3 · 4 = 12) or related (x + y < 1)."""
    gold_sides, sides = split_outside(gold, r"=|\\in\b"), split_outside(answer, r"=|\\in\b")
    if len(gold_sides) == len(sides) == 1:
        return _same_inequality(gold, answer) if re.search(ORDER, gold + answer) else _same_value(gold, answer)
    gold_name = as_written(gold_sides[0]) if _is_named(gold) else None
    name = as_written(sides[0]) if _is_named(answer) else None
    if len(gold_sides) == len(sides) == 2 and (gold_name is None or gold_name != name):
        if same_equation(gold_sides, sides, solved=gold_name is not None):
            return True
        if gold_name is None:
            return _same_in_order(gold_sides, sides)
    if gold_name and name and gold_name != name:
        return False
    gold_values, values = gold_sides[bool(gold_name) :], sides[bool(name) :]
    return all(equivalent(gold_value, value) for gold_value in gold_values for value in values)


def _same_inequality(gold: str, answer: str) -> bool:
    gold_signs, signs = re.findall(ORDER, gold), re.findall(ORDER, answer)
    gold_sides, sides = split_outside(gold, ORDER), split_outside(answer, ORDER)
    if len(gold_sides) == 1 or len(sides) == 1:
        return False
    return (gold_signs == signs and _same_in_order(gold_sides, sides)) or (
        gold_signs == [_MIRRORED[sign] for sign in reversed(signs)] and _same_in_order(gold_sides, sides[::-1])
    )


def _same_value(gold: str, answer: str) -> bool:
    (gold, gold_unit), (answer, unit) = split_unit(gold), split_unit(answer)
    return units_agree(gold_unit, unit) and same_expression(gold, answer)


def _same_in_order(gold_parts: Sequence[str], parts: Sequence[str]) -> bool:
    return len(gold_parts) == len(parts) and all(map(equivalent, gold_parts, parts))


def _same_in_any_order(gold_parts: Sequence[str], parts: Sequence[str]) -> bool:
    if len(gold_parts) != len(parts):
        return False
    unmatched = list(parts)
    for gold in gold_parts:
        match = next((part for part in unmatched if equivalent(gold, part)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _name_first(text: str) -> str:
    """Rewrite 5 = x as x = 5."""
    sides = split_outside(text, "=")
    turns = (
        len(sides) == 2 and re.fullmatch(_VARIABLE, sides[1]) and not re.search(r"(?<![A-Za-z\\])[A-Za-z]", sides[0])
    )
    return "=".join(sides[::-1]) if turns else text


def _as_separate_equations(text: str) -> str | None:
    """Rewrite (x, y) = (2, 1) as x = 2, y = 1."""
    sides = split_outside(text, "=")
    if (
        len(sides) != 2
        or not _is_named(text)
        or not all(side[:1] + side[-1:] == "()" and encloses(side[1:-1]) for side in sides)
    ):
        return None
    names, values = (split_outside(side[1:-1], ",") for side in sides)
    return ", ".join(map("=".join, zip(names, values, strict=True))) if len(names) == len(values) > 1 else None


def as_interval(text: str) -> str:
    """Rewrite bounds on one variable, such as 1 < x ≤ 4, as x ∈ (1, 4]."""
    sides, signs = split_outside(text, ORDER), re.findall(ORDER, text)
    if set(signs) <= {">", r"\ge"}:
        sides, signs = sides[::-1], [_MIRRORED[sign] for sign in reversed(signs)]
    variables = [index for index, side in enumerate(sides) if re.fullmatch(_VARIABLE, side)]
    if len(sides) != len(signs) + 1 or not set(signs) <= {"<", r"\le"} or len(variables) != 1 or not signs:
        return text
    if variables == [0]:
        sides, signs = [r"-\infty", *sides], ["<", *signs]
    elif len(sides) == 2:
        sides, signs = [*sides, r"\infty"], [*signs, "<"]
    if len(sides) != 3 or variables == [2] or any(len(split_outside(side, _LISTED)) > 1 for side in sides):
        return text
    return rf"{sides[1]} \in {'(' if signs[0] == '<' else '['}{sides[0]},{sides[2]}{')' if signs[1] == '<' else ']'}"


def with_both_signs(parts: list[str]) -> list[str]:
    return [
        part.replace(r"\pm", sign) for part in parts for sign in (("+", "-") if part.count(r"\pm") == 1 else (r"\pm",))
    ]


def _is_named(text: str) -> bool:
    sides = split_outside(text, r"=|\\in\b")
    is_word = sides[0].startswith("\\text")
    return len(sides) > 1 and bool(_NAME.fullmatch(sides[0])) and not (is_word and alters_value(unwrap(sides[0])))


def encloses(inside: str) -> bool:
    return balanced(inside, _OPENERS, _CLOSERS)


def split_outside(text: str, separator: str) -> list[str]:
    """Split at the separators that lie outside all brackets."""
    parts, start = [], 0
    for match in re.finditer(separator, text):
        if encloses(text[start : match.start()]):
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]
