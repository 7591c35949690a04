"""Run a custom reward function in workers that can be killed."""

import inspect
import math
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Grade, Problem, Verdict
from reasoning_grpo.verifier.workers import MEMORY_LIMIT_BYTES, KillablePool, confine, processor_time_limit


class Reward(KillablePool):
    def __init__(self, name: str, workers: int, seconds: float, solved_at: float, failure_reward: float) -> None:
        super().__init__(workers, partial(_start, name), seconds)
        self._name, self._seconds, self._solved_at, self._failure_reward = name, seconds, solved_at, failure_reward
        self._has_warned = False

    def grade(self, cases: Sequence[tuple[Problem, str]]) -> list[Grade]:
        calls = [
            (
                self._name,
                text,
                {**problem.columns, "question": problem.question, "answer": problem.answer},
                self._seconds,
            )
            for problem, text in cases
        ]
        return list(map(self._grade, self.results(_call, calls)))

    def _grade(self, result: float | str | Exception) -> Grade:
        if isinstance(result, float):
            return Verdict.CORRECT if result >= self._solved_at else Verdict.WRONG, result
        timed_out = isinstance(result, TimeoutError)
        if not self._has_warned:
            self._has_warned = True
            cause = "It exceeded verifier.reward_seconds." if timed_out else result
            print(f"Warning: {self._name} failed, and further failures are only counted. {cause}", file=sys.stderr)
        return Verdict.TIMEOUT if timed_out else Verdict.FAULT, self._failure_reward


def import_reward(name: str) -> Callable[[str, dict[str, Any]], Any]:
    """Import `module:function` from PYTHONPATH or the working folder, and check its signature."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # whatever the module raises
        raise BadInput(
            f"verifier.reward: cannot import {name} ({error!r}). Put its module in this folder or on PYTHONPATH."
        ) from error
    try:
        inspect.signature(function).bind("completion", {})
    except TypeError as error:
        raise BadInput(f"verifier.reward: {name} must be a function of (completion, problem): {error}.") from error
    return function


def _start(name: str) -> None:
    with suppress(BadInput):  # each call then reports the error
        import_reward(name)
    confine(MEMORY_LIMIT_BYTES)


def _call(name: str, completion: str, problem: dict[str, Any], seconds: float) -> float | str:
    """Return the reward, or a message that says what went wrong."""
    try:
        with processor_time_limit(seconds * (os.cpu_count() or 1)):  # in case the parent process has died
            value = import_reward(name)(completion, problem)
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            return f"It returned {value!r:.80}, and must return a finite number."
        return float(value)
    except Exception:
        return f"It raised:\n{traceback.format_exc(limit=-3)}"
