"""Generate the one-step word problems of the `tiny` benchmark, deterministically."""

from collections.abc import Iterator
from itertools import product

from reasoning_grpo.algorithm.seeds import derive_seed

HELD_OUT = 128
WORDINGS_IN_TRAINING = 4
OPERANDS = range(2, 13)
NAMES = ("Mia", "Tom", "Anna", "Ben", "Lily", "Sam", "Emma", "Jack")
THINGS = ("pens", "apples", "books", "coins", "cards", "shells", "eggs", "stamps")
KINDS = {
    "add": "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
    "take_away": "{name} has {a} {things} and gives away {b}. How many {things} are left?",
    "multiply": "{name} has {a} boxes with {b} {things} in each. How many {things} are there?",
    "share": "{name} shares {a} {things} equally among {b} friends. How many does each get?",
    "unknown_start": "{name} lost {a} {things} and has {b} left. How many did {name} have at first?",
    "how_many_more": "{name} has {a} {things} and Max has {b}. How many more does {name} have?",
}
# A kind and its two operands, smaller first, so that 3 + 5 is held out together with 5 + 3.
Fact = tuple[str, int, int]


def word_problems(split: str) -> Iterator[tuple[str, str]]:
    """Yield (question, answer) for `train` or `eval`. No fact is in both."""
    by_fact = problems_by_fact()
    shuffled = sorted(by_fact, key=lambda fact: derive_seed("held out", *fact))
    for fact in shuffled[:HELD_OUT] if split == "eval" else shuffled[HELD_OUT:]:
        forms = by_fact[fact]
        for wording in range(1 if split == "eval" else WORDINGS_IN_TRAINING):
            pick = derive_seed("wording", *fact)
            a, b, answer = forms[(pick // 64 + wording) % len(forms)]
            name, things = (NAMES[(pick + wording) % len(NAMES)], THINGS[(pick // 8 + 3 * wording) % len(THINGS)])
            yield KINDS[fact[0]].format(name=name, things=things, a=a, b=b), str(answer)


def problems_by_fact() -> dict[Fact, list[tuple[int, int, int]]]:
    """Return the (first number, second number, answer) forms of each fact."""
    facts: dict[Fact, list[tuple[int, int, int]]] = {}
    for kind, x, y in product(KINDS, OPERANDS, OPERANDS):
        a, b, answer = {
            "add": (x, y, x + y),
            "take_away": (x, y, x - y),
            "multiply": (x, y, x * y),
            "share": (x * y, y, x),
            "unknown_start": (x, y, x + y),
            "how_many_more": (x, y, x - y),
        }[kind]
        if answer > 0 and answer not in (a, b):  # or copying a number from the question would score
            facts.setdefault((kind, min(x, y), max(x, y)), []).append((a, b, answer))
    return facts
