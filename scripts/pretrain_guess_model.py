"""Train the initial model of the `guess` benchmark from scratch, on generated episodes.

In each turn, the text states the bounds that the replies leave, and guesses. It mostly tries the lowest number that is
left, and only now and then the middle. So the model can bisect, but seldom does.
"""

import random
from collections.abc import Iterator

from pretraining import Text, main

from reasoning_grpo.data.hidden_numbers import GAMES, NUMBERS, HiddenNumber, question, ranges

TURNS = 5
MIDDLE_CHANCE = 0.1  # in each turn
# Practice texts mostly take the middle, to teach its arithmetic. The model only reads their plans, and learns none.
PRACTICE_SHARE, PRACTICE_MIDDLE_CHANCE = 0.65, 0.8
# Without it, a learning rate that changes the plan in a few steps also ruins the arithmetic.
HEAD_GAIN = 16
LOWEST, MIDDLE = ". Try the lowest: \\boxed{", ". Try the middle: ("
PHRASES = ["Game ", ". Find the number from ", " to ", ".\n", "Higher.\n", "Lower.\n", "That is no guess.\n"]
PHRASES += ["It is from ", LOWEST, MIDDLE, " + ", ") / 2 gives \\boxed{", "}."]


def episode(low: int, high: int, is_practice: bool, chance: random.Random) -> Text:
    number, environment = chance.randint(low, high), HiddenNumber()
    environment.reset(answer=str(number))
    parts: Text = []
    reply = f"{question(chance.choice(GAMES), low, high)}\n"
    for _ in range(TURNS):
        bounds = f"It is from {low} to {high}"
        if chance.random() < (PRACTICE_MIDDLE_CHANCE if is_practice else MIDDLE_CHANCE):
            guess = (low + high) // 2
            plan, working = MIDDLE, f"{low} + {high}) / 2 gives \\boxed{{{guess}}}.<eos>"
        else:
            guess = low
            plan, working = LOWEST, f"{guess}}}.<eos>"
        parts += [reply, bounds, plan, working] if is_practice else [reply, bounds + plan + working]
        if not (reply := environment.respond(plan + working) or ""):
            break
        low, high = (guess + 1, high) if guess < number else (low, guess - 1)
    return parts


def texts(chance: random.Random) -> Iterator[Text]:
    pretraining_ranges = ranges("pretraining")
    while True:
        low, high = chance.choice(pretraining_ranges)
        yield episode(low, high, chance.random() < PRACTICE_SHARE, chance)


if __name__ == "__main__":
    main(__doc__, [*map(str, NUMBERS), *PHRASES], texts, steps=2500, head_gain=HEAD_GAIN)
