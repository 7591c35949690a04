"""The outcome of one check."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

Status = Literal["ok", "warning", "skipped", "failed"]


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    status: Status
    detail: str
    fix: str = ""


Judged = TypeVar("Judged", Result, Row)


def worst(results: Iterable[Judged]) -> Judged:
    return max(results, key=lambda one: get_args(Status).index(one.status))


def judged(holds: bool, detail: str) -> Result:
    return Result("ok" if holds else "failed", detail)


def within(error: float, limit: float, what: str) -> Result:
    """`what` has a place for the error."""
    return judged(error <= limit, f"{what.format(f'{error:.1e}')} (limit {limit:g}).")
