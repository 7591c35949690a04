"""Find the reference (gold) answer in a cell, which may hold a whole solution, and decide whether it is fit to use."""

import ast
import re
import warnings
from fractions import Fraction
from typing import Any

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier.extraction import Extraction, box_spans
from reasoning_grpo.verifier.grading import grade_plain

_OTHER_BOXES = re.compile(r"\\(?:fbox|framebox)\s*(?=\{)")
_BARE_BOX = re.compile(r"\\boxed ++([^\s${}]+?)(?=[.,]?(?:[\s$]|\\[)\]]|$))")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)*\]", re.DOTALL)  # as JSON, Python and NumPy print it
_ONE_NUMBER = re.compile(r"\[\s*(-?\d+(?:\.\d+)?)\s*\]")
# In a string that is not escaped, the \f of \frac is a form feed. These would pass for white space.
_EATEN_COMMAND = re.compile(
    r"[\f\v](?=[a-z])|\t(?=ext|imes|heta|an|frac|riangle|au|ilde)|\r(?=ight|ho|angle|floor|ceil|m\b)|\n(?=eq\b|abla)"
)
_LONG_DECIMAL = re.compile(r"-?[0-9]{0,20}\.([0-9]{4,40})")
_CONTROL = re.compile(r"[\x00-\t\v\f]")
MAX_WORDS = 4
_NOT_PROSE = re.compile(r"\\(?:begin|end|operatorname)\{[^{}]*\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|\b(?:and|or)\b")
# Letters beside an operator, an index or a bracket are variables. Two Chinese characters count as a word.
_WORD = re.compile(r"[\u3400-\u9fff]{2}|(?<![\w^_+=*/-])(?<![+=*/-] )[^\W\d_]{2,}+(?![\w^_(]| ?[+=*/-])")
_PLACEHOLDER = re.compile(r"\W*(?:\\text\{)?(?:proof|notfound|n/a)\W*", re.IGNORECASE)


def listed_answers(value: Any) -> list[Any]:
    """Return a cell's answers, unpacking a list even if it was saved as text. A lost backslash becomes a NUL."""
    answers = value if isinstance(value, list) else [value]
    if len(answers) == 1 and isinstance(text := answers[0], str):
        if _QUOTED_LIST.fullmatch(text.strip()):
            answers = list(map(_unquoted, _QUOTED.findall(text)))
        elif number := _ONE_NUMBER.fullmatch(text.strip()):
            answers = [number[1]]
    return [_EATEN_COMMAND.sub("\0", answer) if isinstance(answer, str) else answer for answer in answers]


def _unquoted(literal: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns that the \s of \sqrt is not an escape
            return ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        return literal[1:-1]


def find_gold(cell: str, is_solution: bool) -> tuple[str, str | None]:
    """Return (reference answer, None), or else an empty answer and the reason to drop the row."""
    text = _BARE_BOX.sub(r"\\boxed{\1}", _OTHER_BOXES.sub(r"\\boxed", cell)) if "box" in cell else cell
    boxes = list(dict.fromkeys(text[span].strip() for span in box_spans(text)))
    if len(boxes) > 1:
        return "", "several boxed answers"
    gold = boxes[0] if boxes else final_answer(cell)
    if is_solution and not boxes:
        if count_words(gold) or "\n" in gold:
            return "", "solution without a boxed answer"
        gold = re.sub(r"^\$([^$]+)\$$", r"\1", gold).strip()
    if _CONTROL.search(gold):
        return "", "gold answer has a control character, as from a lost backslash"
    return gold, None if gold else "missing answer"


def rounded_fraction(gold: str) -> Fraction | None:
    """Return the fraction that a decimal such as 0.8333 is a rounding of. Only a simple one cannot be chance."""
    if not (decimal := _LONG_DECIMAL.fullmatch(gold)):
        return None
    value, places = Fraction(gold), min(len(decimal[1]), 12)  # a float's last places are noise
    simple = value.limit_denominator(10 ** (places // 3))
    return simple if 0 < abs(value - simple) * 10**places < 1 else None


def final_answer(text: str) -> str:
    """Return the text after ####, where GSM8K puts the answer, or else the whole text."""
    return text.rpartition("####")[2].strip()


def count_words(text: str) -> int:
    """Count distinct words, so that a unit on every member of a list counts once."""
    return len(set(_WORD.findall(_NOT_PROSE.sub(" ", text))))


def gold_fault(gold: str, extraction: Extraction) -> str | None:
    """Return the reason to drop a problem with this reference answer, or None to keep it."""
    if _PLACEHOLDER.fullmatch(gold) or count_words(gold) > MAX_WORDS:
        return "gold answer is a sentence or a proof"
    value = gold if extraction == "boxed" else gold.rpartition("=")[2]
    written = f"\\boxed{{{value}}}" if extraction == "boxed" else value
    return None if grade_plain(value, written, extraction) is Verdict.CORRECT else "gold answer fails against itself"
