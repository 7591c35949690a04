"""Train the initial model of the `guess` benchmark from scratch, on generated episodes.

In each turn, the text states the bounds that the replies leave, and guesses. Most guesses creep in from one end of the
range, and only a few take its middle. So the model can bisect, but seldom does.
"""

import random
from collections.abc import Iterator

from pretraining import Text, main

from reasoning_grpo.data.hidden_numbers import GAMES, NUMBERS, HiddenNumber, question, ranges

TURNS, MIDDLE_SHARE = 5, 0.125
PHRASES = ["Game ", ". Find the number from ", " to ", ".\n", "Higher.\n", "Lower.\n", "That is no guess.\n"]
PHRASES += ["It is from ", ". Try the lowest: \\boxed{", ". Try the highest: \\boxed{", ". Try the middle: ("]
PHRASES += [" + ", ") / 2 gives \\boxed{", "}."]


def turn(low: int, high: int, chance: random.Random) -> tuple[str, int]:
    """Return the text of one turn, and its guess."""
    if chance.random() < MIDDLE_SHARE:
        plan, guess = f"middle: ({low} + {high}) / 2 gives", (low + high) // 2
    else:
        plan, guess = chance.choice([("lowest:", low), ("highest:", high)])
    return f"It is from {low} to {high}. Try the {plan} \\boxed{{{guess}}}.", guess


def episode(low: int, high: int, chance: random.Random) -> Text:
    number, environment = chance.randint(low, high), HiddenNumber()
    environment.reset(answer=str(number))
    parts: Text = []
    reply: str | None = f"{question(chance.choice(GAMES), low, high)}\n"
    while reply and len(parts) < 2 * TURNS:
        text, guess = turn(low, high, chance)
        parts += [reply, f"{text}<eos>"]
        reply = environment.respond(text)
        low, high = (guess + 1, high) if guess < number else (low, guess - 1)
    return parts


def texts(chance: random.Random) -> Iterator[Text]:
    pretraining_ranges = ranges("pretraining")
    while True:
        yield episode(*chance.choice(pretraining_ranges), chance)


if __name__ == "__main__":
    main(__doc__, [*map(str, NUMBERS), *PHRASES], texts, steps=3000)
