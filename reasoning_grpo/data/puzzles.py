"""Generate the problems of the `puzzle` benchmark, deterministically.

    Find n from 1 to 8 so that n × 2 + 3 - 9 = 0.

The model solves one by trial: it picks a candidate, works out the left side, and checks whether that gives 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, permutations, product
from operator import add, mul, sub

from reasoning_grpo.algorithm.seeds import derive_seed

Operation = tuple[str, int]
OPERATORS = {"+": add, "-": sub, "×": mul}
SUMS: list[Operation] = list(product("+-", range(1, 10)))
OPERATIONS = [*SUMS, ("×", 2), ("×", 3)]
VALUES = range(-15, 31)  # no candidate's working leaves this range
DIFFICULTIES = [(6, 3), (9, 3), (9, 4), (12, 4)]  # the number of candidates, and of operations
# An equation belongs to one split, whatever the range of n. Each split gets so many of every ten.
SPLITS = ["eval"] * 2 + ["train"] * 3 + ["pretraining"] * 5
PER_DIFFICULTY = {"train": 256, "eval": 128}


@dataclass(frozen=True)
class Puzzle:
    operations: tuple[Operation, ...]
    candidates: int
    solution: int

    def values(self, candidate: int) -> list[int]:
        """Return the candidate, and its value after each operation."""
        return list(accumulate(self.operations, lambda value, by: OPERATORS[by[0]](value, by[1]), initial=candidate))

    @property
    def question(self) -> str:
        left_side = "".join(f" {sign} {number}" for sign, number in self.operations)
        return f"Find n from 1 to {self.candidates} so that n{left_side} = 0."


def puzzles(split: str) -> Iterator[tuple[str, str]]:
    """Yield (question, answer) for `train` or `eval`, equally many of each difficulty."""
    for difficulty in DIFFICULTIES:
        shuffled = sorted(all_puzzles(split, *difficulty), key=lambda puzzle: derive_seed("puzzle", puzzle.question))
        yield from ((puzzle.question, str(puzzle.solution)) for puzzle in shuffled[: PER_DIFFICULTY[split]])


def all_puzzles(split: str, candidates: int, steps: int) -> Iterator[Puzzle]:
    """Yield the puzzles of one difficulty. The left side grows with n, so each has exactly one solution."""
    for first, sums in product(OPERATIONS, permutations(SUMS, steps - 1)):  # only n is multiplied: no brackets needed
        factor, added = (first[1], sums) if first[0] == "×" else (1, (first, *sums))
        solution, remainder = divmod(-sum(OPERATORS[sign](0, number) for sign, number in added), factor)
        if remainder or not 1 <= solution <= candidates or first in sums:
            continue
        puzzle = Puzzle((first, *sums), candidates, solution)
        if SPLITS[derive_seed("left side", *map(str, puzzle.operations)) % len(SPLITS)] != split:
            continue
        if all(value in VALUES for value in puzzle.values(1) + puzzle.values(candidates)):
            yield puzzle
