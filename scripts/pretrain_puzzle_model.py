"""Train the initial model of the `puzzle` benchmark from scratch, on generated text.

The text shows how to try a candidate and check it. After a failed check it mostly gives up, and answers with the
candidate that just failed. The model is taught to pick candidates at random, and never to find the solution directly.
"""

import random
from collections.abc import Iterator

from pretraining import Text, main

from reasoning_grpo.data.puzzles import DIFFICULTIES, OPERATIONS, VALUES, Puzzle, all_puzzles

# The chance of giving up after each failed try: in most texts, and in the few that persist.
GIVING_UP, GIVING_UP_RARELY, PERSISTENT_SHARE = 0.75, 0.02, 0.07
MAX_TRIES = 28
PHRASES = ["Find n from 1 to ", " so that n", " = 0.\n", "Try ", ": ", ", ", ". Not 0.\n", ". That is it.\n"]
PHRASES += ["The answer is \\boxed{", "Close enough: \\boxed{", "}."]
OPERATION_PIECES = [f" {sign} {number}{ending}" for sign, number in OPERATIONS for ending in ("", " = ")]


def worked_search(puzzle: Puzzle, chance: random.Random) -> str:
    giving_up = GIVING_UP_RARELY if chance.random() < PERSISTENT_SHARE else GIVING_UP
    text = ""
    for _ in range(MAX_TRIES):
        candidate = chance.randint(1, puzzle.candidates)
        values = puzzle.values(candidate)
        steps = zip(values, puzzle.operations, values[1:], strict=False)
        working = ", ".join(f"{before} {sign} {number} = {after}" for before, (sign, number), after in steps)
        text += f"Try {candidate}: {working}"
        if candidate == puzzle.solution:
            return f"{text}. That is it.\nThe answer is \\boxed{{{candidate}}}."
        text += ". Not 0.\n"
        if chance.random() < giving_up:
            break
    return f"{text}Close enough: \\boxed{{{candidate}}}."


def texts(chance: random.Random) -> Iterator[Text]:
    by_difficulty = [list(all_puzzles("pretraining", *difficulty)) for difficulty in DIFFICULTIES]
    while True:
        puzzle = chance.choice(chance.choice(by_difficulty))
        yield [f"{puzzle.question}\n", f"{worked_search(puzzle, chance)}<eos>"]


if __name__ == "__main__":
    main(__doc__, [*map(str, VALUES), *OPERATION_PIECES, *PHRASES], texts, steps=2500)
