"""Reading a run's records, which may have been edited."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError, model_validator

from reasoning_grpo.records import Problem, Verdict

MAX_BYTES = 2**33
Row = TypeVar("Row", bound=BaseModel)


class UnreadableRecord(Exception):
    def __init__(self, message: str, path: Path, line: int | None = None) -> None:
        super().__init__(message)
        self.path, self.line = path, line


class ProblemRow(BaseModel):
    id: str
    question: str
    answer: str

    @property
    def problem(self) -> Problem:
        return Problem(self.id, self.question, self.answer)


class PreparedRow(ProblemRow):
    columns: dict[str, Any] = {}


class EvalRow(ProblemRow):
    weights_version: int
    completion: str
    verdict: Verdict
    correct: bool
    reward: float | None = None


class GroupRow(ProblemRow):
    weights_version: int
    draw: int
    completions: list[str] = Field(min_length=1)
    lengths: list[PositiveInt]
    verdicts: list[Verdict]
    rewards: list[FiniteFloat]
    chosen: list[int]
    advantages: list[float]
    rescued: bool

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        count = len(self.completions)
        if {len(self.lengths), len(self.verdicts), len(self.rewards)} != {count} or set(self.chosen) - set(
            range(count)
        ):
            raise ValueError("its lists do not describe the same candidates")
        return self


class MetricsRow(BaseModel, extra="allow"):
    step: int


def read_rows(path: Path, kind: type[Row]) -> Iterator[tuple[int, Row]]:
    """Each with its line's number."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UnreadableRecord("This record is missing, or over 8 GiB.", path)
    with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield number, kind.model_validate_json(line)
                except ValidationError as error:
                    first = error.errors()[0]
                    field = "".join(f"{part}: " for part in first["loc"])
                    raise UnreadableRecord(f"This row is malformed: {field}{first['msg']}.", path, number) from error
