"""Finding the gold answer in a cell, which may hold a whole solution."""

import re

from reasoning_grpo.verifier.extraction import box_spans
from reasoning_grpo.verifier.golds import count_words

_OTHER_BOXES = re.compile(r"\\(?:fbox|framebox)\s*(?=\{)")
_BARE_BOX = re.compile(r"\\boxed ++([^\s${}]+?)(?=[.,]?(?:[\s$]|\\[)\]]|$))")


def find_gold(cell: str, is_solution: bool) -> tuple[str, str | None]:
    """The gold, or else why the row has none."""
    text = _BARE_BOX.sub(r"\\boxed{\1}", _OTHER_BOXES.sub(r"\\boxed", cell)) if "box" in cell else cell
    boxes = list(dict.fromkeys(text[span].strip() for span in box_spans(text)))
    if len(boxes) > 1:
        return "", "several boxed answers"
    gold = boxes[0] if boxes else final_answer(cell)
    if is_solution and not boxes:
        if count_words(gold) or "\n" in gold:
            return "", "solution without a boxed answer"
        gold = re.sub(r"^\$([^$]+)\$$", r"\1", gold).strip()
    return gold, None if gold else "missing answer"


def final_answer(text: str) -> str:
    """GSM8K puts the worked solution first, and the answer after ####."""
    return text.rpartition("####")[2].strip()
