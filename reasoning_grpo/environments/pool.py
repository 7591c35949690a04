"""The processes that hold an environment's instances.

Unlike the verifier's pool, this one sends all turns of an episode to the same process. If a process dies, only the
episode that it was playing fails. Its successor rebuilds the others from their turns.
"""

import math
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Self

from reasoning_grpo.environments.playing import Play, Played, serve
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.records import Verdict


class EnvironmentPool:
    def __init__(self, name: str, processes: int, seconds: float) -> None:
        self._processes = [_Process(name, seconds) for _ in range(processes)]
        for process in self._processes:
            process.await_start()

    def send(self, plays: Sequence[Play]) -> None:
        for play in plays:
            self._processes[play.episode % len(self._processes)].queued.append(play)
        for process in self._processes:
            process.send_queued()

    def receive(self, seconds: float = math.inf, enough: float = math.inf) -> dict[int, Played]:
        """Return results by episode. Wait so long at most, until there are `enough` or no play is left."""
        results: dict[int, Played] = {}
        deadline = time.monotonic() + seconds
        while busy := {process.connection: process for process in self._processes if process.sent}:
            left = 0 if len(results) >= enough else max(deadline - time.monotonic(), 0)
            if not (ready := wait(list(busy), None if left == math.inf else left)):
                break
            results.update(process.receive() for connection, process in busy.items() if connection in ready)
        return results

    def results(self, plays: Sequence[Play]) -> list[Played]:
        """Play each in a new instance of the environment."""
        self.send(plays)
        results = self.receive()
        self.forget()
        return [results[play.episode] for play in plays]

    def any_differs(self, plays: Sequence[Play], results: Sequence[Played], repeats: int = 1) -> bool:
        """Play each again, in the next process each time, to find an environment that is not deterministic."""
        for shift in range(1, repeats + 1):
            again = self.results([replace(play, episode=play.episode + shift) for play in plays])
            if any(new != old and not (new.failure or old.failure) for new, old in zip(again, results, strict=True)):
                return True
        return False

    def forget(self) -> None:
        """Drop the instances of all episodes, whose numbers may then be used again."""
        for process in self._processes:
            process.send(None)

    def close(self) -> None:
        for process in self._processes:
            process.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Process:
    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self.queued: list[Play] = []
        self.sent: deque[Play] = deque()
        self._start()

    def await_start(self) -> None:
        try:
            self.connection.recv()
        except (EOFError, OSError) as error:
            raise RunFailed(f"environment.name: a new process could not import {self._name}.") from error

    def send_queued(self) -> None:
        """Send only to an idle process. A busy one does not read, and both sides could block in a write."""
        if self.queued and not self.sent:
            self.send(self.queued)
            self.sent, self.queued = deque(self.queued), []

    def send(self, plays: list[Play] | None) -> None:
        with suppress(OSError):  # `receive` finds that it has died
            self.connection.send(plays)

    def receive(self) -> tuple[int, Played]:
        play = self.sent.popleft()
        try:
            played = self.connection.recv()
        except (EOFError, OSError):
            played = self._replace()
        self.send_queued()
        return play.episode, played

    def stop(self) -> None:
        self.connection.close()
        self._process.join(1)
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy the model and its threads
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, self._name, self._seconds))
        self._process.start()
        theirs.close()

    def _replace(self) -> Played:
        """Start a successor to the process that died, and return the result of the play that it died in."""
        self.stop()
        status = self._process.exitcode
        self.queued, self.sent = [*self.sent, *self.queued], deque()
        self._start()
        self.await_start()
        if status == -signal.SIGALRM:
            return Played(
                failure=Verdict.TIMEOUT, cause=f"It took over {self._seconds:g} s (environment.turn_seconds)."
            )
        return Played(failure=Verdict.FAULT, cause=f"Its process ended with status {status}.")
