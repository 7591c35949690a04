"""Tell when two questions are the same problem, and when they nearly are."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from reasoning_grpo.records import Problem

SIMILARITY = 0.7  # the Jaccard index of two questions' trigrams, from which they are near-duplicates
_LATEX_SPACE = re.compile(r"(\\\\)|\\[,;:! ]|\\q?quad(?![A-Za-z])|~")  # the group is a line break, which stays
_BETWEEN_DIGITS = re.compile(r"(?<=\d)\s+(?=\d)")
_TOKEN = re.compile(r"[A-Za-z]+|\d+|[-+*/^=<>]|\w")
Trigram = tuple[str, ...]


def without_spacing(text: str) -> str:
    """Remove white space and LaTeX's spaces. One stays between digits, since 2 1/2 is not 21/2."""
    numbers_apart = _BETWEEN_DIGITS.split(_LATEX_SPACE.sub(r"\1 ", text))
    return " ".join("".join(part.split()) for part in numbers_apart)


def question_key(question: str) -> bytes:
    """Return a key that is the same for questions that differ only in case or spacing."""
    return hashlib.sha256(without_spacing(question).casefold().encode()).digest()


def near_duplicates(held_out: Sequence[Problem], training: Iterable[Problem]) -> list[Problem]:
    """Return the held-out problems that have a near-duplicate among the training problems."""
    trigrams = [_trigrams(problem.question) for problem in held_out]
    counts = Counter(trigram for of_problem in trigrams for trigram in of_problem)
    # A near-duplicate lacks at most 1 - SIMILARITY of a question's trigrams, so it has one of any more than that.
    # Indexing only the rarest leaves few candidates to compare.
    holders: dict[Trigram, list[int]] = defaultdict(list)
    for index, of_problem in enumerate(trigrams):
        needed = len(of_problem) - int(SIMILARITY * len(of_problem)) + 1
        for trigram in sorted(of_problem, key=counts.__getitem__)[:needed]:
            holders[trigram].append(index)

    found: set[int] = set()
    for problem in training:
        other = _trigrams(problem.question)
        candidates = {index for trigram in other for index in holders.get(trigram, ())} - found
        found.update(index for index in candidates if _similarity(trigrams[index], other) >= SIMILARITY)
    return [held_out[index] for index in sorted(found)]


def _trigrams(question: str) -> set[Trigram]:
    """Return each three adjacent words, numbers or operators. A shorter question is its own only trigram."""
    tokens = _TOKEN.findall(question.casefold())
    return set(zip(tokens, tokens[1:], tokens[2:], strict=False)) or {tuple(tokens)}


def _similarity(first: set[Trigram], second: set[Trigram]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)
