"""Generate the problems of the `guess` benchmark, deterministically, and define its environment.

    Game 3. Find the number from 20 to 49.

The question says nothing more about the number, so the model can find it only from the replies to its guesses.
"""

import random
import re
from collections.abc import Iterator

from reasoning_grpo.algorithm.seeds import derive_seed

NUMBERS = range(1, 65)
RANGE_SIZES = range(16, 32)  # five guesses are always enough for bisection
GAMES = range(1, 5)  # each range is played with so many different numbers
SPLITS = {"eval": slice(0, 128), "train": slice(128, 384), "pretraining": slice(128, None)}  # of the shuffled ranges


class HiddenNumber:
    """Tell the model whether the number is higher or lower than its guess. A right guess ends the episode."""

    def reset(self, answer: str, **row: object) -> None:
        self._number = int(answer)

    def respond(self, text: str) -> str | None:
        guesses = re.findall(r"\\boxed\{(\d{1,9})\}", text)
        if not guesses:
            return "That is no guess.\n"
        guess = int(guesses[-1])
        if guess == self._number:
            return None
        return "Higher.\n" if guess < self._number else "Lower.\n"


def hidden_numbers(split: str) -> Iterator[tuple[str, str]]:
    """Yield (question, answer) for `train` or `eval`. They have no range in common."""
    for low, high in ranges(split):
        numbers = random.Random(derive_seed("hidden numbers", low, high)).sample(range(low, high + 1), len(GAMES))
        for game, number in zip(GAMES, numbers, strict=True):
            yield question(game, low, high), str(number)


def ranges(split: str) -> list[tuple[int, int]]:
    every = [(low, low + size - 1) for size in RANGE_SIZES for low in NUMBERS if low + size - 1 in NUMBERS]
    return sorted(every, key=lambda bounds: derive_seed("range", *bounds))[SPLITS[split]]


def question(game: int, low: int, high: int) -> str:
    return f"Game {game}. Find the number from {low} to {high}."
