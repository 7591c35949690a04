"""Decide which reference answers are fit to train on. This uses no algebra, so every machine decides alike."""

import re

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier.extraction import Extraction
from reasoning_grpo.verifier.grading import grade_plain

MAX_WORDS = 4
_NOT_PROSE = re.compile(r"\\(?:begin|end|operatorname)\{[^{}]*\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|\b(?:and|or)\b")
# Letters beside an operator, an index or a bracket are variables. Two Chinese characters count as a word.
_WORD = re.compile(r"[\u3400-\u9fff]{2}|(?<![\w^_+=*/-])(?<![+=*/-] )[^\W\d_]{2,}+(?![\w^_(]| ?[+=*/-])")
_PLACEHOLDER = re.compile(r"\W*(?:\\text\{)?(?:proof|notfound|n/a)\W*", re.IGNORECASE)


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
