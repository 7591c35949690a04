"""Environments that a test names as environment.name=module:Class."""

import os
import random
import time

from reasoning_grpo.data.hidden_numbers import HiddenNumber


class Counter:
    """In TRL's shape: its public methods are tools, and it gives the reward."""

    def reset(self, **row) -> str | None:
        self._count, self._goal = 0, row.get("goal", 5)
        return row.get("hint")

    def add(self, amount: int) -> int:
        """Add to the counter.

        Args:
            amount: How much to add.
        """
        self._count += amount
        return self._count

    async def echo(self, text: str) -> str:
        """Repeat a text.

        Args:
            text: What to repeat.
        """
        return text

    def misbehave(self, how: str) -> str:
        """Do wrong.

        Args:
            how: In which way.
        """
        return _misbehave(how)

    def get_reward(self) -> float:
        return self._count / self._goal


class Echo:
    """Repeats each turn until one says "done". The verifier grades that one."""

    def reset(self, **row):
        if "broken" in row["question"]:
            raise KeyError("no such row")

    def respond(self, text):
        if text.startswith("do "):
            return _misbehave(text.removeprefix("do "))
        return None if "done" in text else text.removeprefix("say ")


class Dice(Echo):
    def respond(self, text):
        return super().respond(text) and str(random.random())


class RandomHint(Echo):
    def reset(self, **row):
        return str(random.random())


class OutOfOrder(Echo):
    def respond(self, text):
        return _misbehave("raise")


class Undocumented:
    def reset(self, **row): ...

    def tool(self, argument): ...


class OwnReward(HiddenNumber):
    """The task of `guess` as custom code, with half a point for a guess that is off by one."""

    def respond(self, text):
        self._last = text
        return super().respond(text)

    def get_reward(self):
        near = [f"{{{self._number + offset}}}" in self._last for offset in (0, -1, 1)]
        return 1.0 if near[0] else any(near) / 2


class Fickle(HiddenNumber):
    def respond(self, text):
        return super().respond(text) and random.choice(["Higher.\n", "Lower.\n"])


class Shuffled(HiddenNumber):
    """Gives the replies that belong to another number of the same range. A right guess still ends the episode."""

    def reset(self, question, answer, **row):
        super().reset(answer)
        low, _, high = question.removesuffix(".").split()[-3:]
        self._other = HiddenNumber()
        self._other.reset(str(random.Random(question).randint(int(low), int(high))))

    def respond(self, text):
        return super().respond(text) and (self._other.respond(text) or "Higher.\n")


def _misbehave(how):
    if how == "raise":
        raise RuntimeError("out of order")
    if how == "hang":
        time.sleep(3600)
    if how == "exit":
        os._exit(3)
    return {"huge": "a" * 10**6, "long": "a" * 5000, "bytes": b"7", "surrogate": "\ud800"}[how]
