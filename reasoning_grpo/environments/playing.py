"""Play the model's turns to an environment. This runs in a process of `EnvironmentPool`."""

import asyncio
import inspect
import json
import math
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from reasoning_grpo.environments.classes import import_environment
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Problem, ToolCall, Turn, Verdict, messages_of
from reasoning_grpo.verifier.workers import MEMORY_LIMIT_BYTES, confine

MAX_REPLY_CHARACTERS = 2**16
MAX_CALLS = 32  # in one turn


@dataclass(frozen=True)
class Play:
    """An episode so far. With no turn, it asks only for the text that `reset` returns."""

    episode: int
    problem: Problem
    turns: list[Turn]
    is_last: bool = False  # whether environment.max_turns ends the episode here


@dataclass
class Played:
    observation: str = ""  # what `reset` returned
    # For each turn, its replies and how many of them are errors. No reply ends the episode.
    outcomes: list[tuple[list[str], int]] = field(default_factory=list)
    reward: float | None = None  # from `get_reward`, once the episode has ended
    failure: Verdict | None = None  # TIMEOUT or FAULT, which ends the episode
    cause: str = ""  # of the failure


def serve(connection: Connection, name: str, seconds: float) -> None:
    """Answer each list of plays, one by one, until the connection closes. None forgets all episodes."""
    with suppress(EOFError, BrokenPipeError, ConnectionResetError, BadInput):
        player = Player(name, seconds)
        confine(MEMORY_LIMIT_BYTES)
        connection.send("ready")
        while True:
            plays = connection.recv()
            if plays is None:
                player.episodes.clear()
            for play in plays or []:
                connection.send(player.play(play))


class Player:
    """Holds an instance of the environment per unfinished episode. One that it lacks is rebuilt from the turns."""

    def __init__(self, name: str, seconds: float) -> None:
        self._class, self._seconds = import_environment(name), seconds
        self._runner = asyncio.Runner()
        self.episodes: dict[int, tuple[Any, Played]] = {}

    def play(self, play: Play) -> Played:
        instance, played = self.episodes.pop(play.episode, (None, Played()))
        try:
            if instance is None:
                instance, played.observation = self._reset(play.problem)
            for turn in play.turns[len(played.outcomes) :]:
                with _time_limit(self._seconds):
                    played.outcomes.append(self._replies(instance, turn))
            if play.is_last:
                played.outcomes[-1] = [], played.outcomes[-1][1]
            if play.turns and played.outcomes[-1][0]:
                self.episodes[play.episode] = instance, played
            elif play.turns and self._class.gives_reward:
                played.reward = self._reward(instance)
        except (Exception, SystemExit):
            played.failure, played.cause = Verdict.FAULT, traceback.format_exc(limit=-2, chain=False).partition("\n")[2]
        return played

    def _reset(self, problem: Problem) -> tuple[Any, str]:
        question = messages_of(problem.question)[-1]["content"]
        with _time_limit(self._seconds):
            instance = self._class.factory()
            text = self._call(instance.reset, **problem.columns | {"question": question, "answer": problem.answer})
        return instance, "" if text is None else _checked_text(text, "reset")

    def _replies(self, instance: Any, turn: Turn) -> tuple[list[str], int]:
        if not self._class.tools:
            reply = self._call(instance.respond, turn.text)
            return [] if reply is None else [_checked_text(reply, "respond")], 0
        if len(turn.calls) > MAX_CALLS:
            return [f"Error: a turn may make {MAX_CALLS} tool calls at most."], 1
        replies, errors = [], 0
        for call in turn.calls:
            try:
                replies.append(self._tool_reply(instance, call))
            except Exception as error:  # the model reads it, and may try again
                replies.append(f"Error: {error}"[:1000].encode(errors="replace").decode())
                errors += 1
        return replies, errors

    def _tool_reply(self, instance: Any, call: ToolCall) -> str:
        if not call.name:
            raise ValueError("the tool call is malformed.")
        if call.name not in self._class.tools:
            raise ValueError(f"there is no tool {call.name!r}. The tools are {', '.join(self._class.tools)}.")
        value = self._call(getattr(instance, call.name), **json.loads(call.arguments))
        try:
            json.dumps(value)
        except (TypeError, ValueError):  # bytes, or an object whose text may hold its address
            raise TypeError(f"{call.name} returned a {type(value).__name__}, not text or a JSON value.") from None
        return _checked_text(str(value), call.name)

    def _reward(self, instance: Any) -> float:
        with _time_limit(self._seconds):
            value = self._call(instance.get_reward)
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise TypeError(f"get_reward returned {value!r:.80}, and must return a finite number.")
        return float(value)

    def _call(self, method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        value = method(*arguments, **named)
        return self._runner.run(value) if inspect.iscoroutine(value) else value


def _checked_text(value: Any, method: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{method} returned a {type(value).__name__}, not text.")
    if len(value) > MAX_REPLY_CHARACTERS:
        raise ValueError(f"{method} returned {len(value):,} characters, past the limit of {MAX_REPLY_CHARACTERS:,}.")
    return value.encode().decode()  # this raises on half of a surrogate pair, and leaves no subclass of str


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Limit wall-clock time with SIGALRM, which ends the process even in native code or after its parent was killed."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
