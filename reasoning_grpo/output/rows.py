"""The rows of a run's JSON Lines files. Each is declared once, for writing and for reading back an edited copy."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, PositiveInt, ValidationError, model_validator

from reasoning_grpo.records import Group, Problem, Sample, Turn, Verdict, transcript_length

MAX_BYTES = 2**33
RowT = TypeVar("RowT", bound=BaseModel)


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


def _possible_turns(turns: list[Turn]) -> list[Turn]:
    if not turns or any(turn.tokens < 1 or turn.reply_tokens < 0 or turn.errors < 0 for turn in turns):
        raise ValueError("no episode has such turns")
    return turns


Turns = Annotated[list[Turn], AfterValidator(_possible_turns)]


class EvalRow(ProblemRow):
    weights_version: int
    completion: str
    verdict: Verdict
    correct: bool
    reward: float | None = None  # only under verifier.reward or a custom environment
    turns: Turns | None = None  # of an episode. `completion` is then the text of the last.

    @classmethod
    def of(cls, sample: Sample, with_reward: bool) -> Self:
        return cls.model_construct(
            id=sample.problem.id,
            question=sample.problem.question,
            answer=sample.problem.answer,
            weights_version=sample.weight_versions[0][0],
            completion=sample.text,
            verdict=sample.verdict,
            correct=sample.verdict is Verdict.CORRECT,
            reward=sample.reward if with_reward else None,
            turns=sample.turns or None,
        )


class GroupRow(ProblemRow):
    weights_version: int  # the oldest that generated any of its tokens
    draw: int  # the group's number within its step, under its released name
    completions: list[str] = Field(min_length=1)
    lengths: list[PositiveInt]  # in sampled tokens
    verdicts: list[Verdict]
    rewards: list[FiniteFloat]
    chosen: list[int]  # the numbers of the selected candidates
    advantages: list[float]  # of those
    rescued: bool
    turns: list[Turns] | None = None  # of each episode. Its completion is then the text of the last.

    @classmethod
    def of(cls, group: Group) -> Self:
        first = group.samples[0]
        return cls.model_construct(
            id=group.problem.id,
            question=group.problem.question,
            answer=group.problem.answer,
            weights_version=first.weight_versions[0][0],
            draw=first.id.group,
            completions=[sample.text for sample in group.samples],
            lengths=[sample.sampled_tokens for sample in group.samples],
            verdicts=[sample.verdict for sample in group.samples],
            rewards=group.rewards,
            chosen=[sample.id.candidate for sample in group.selected],
            advantages=[sample.advantage for sample in group.selected],
            rescued=group.rescued,
            turns=[sample.turns for sample in group.samples] if first.turns else None,
        )

    @property
    def episodes(self) -> list[list[Turn]]:
        """Each candidate's turns. A run without an environment has none."""
        return self.turns or [[] for _ in self.completions]

    @property
    def transcript_lengths(self) -> list[int]:
        """Each candidate's length with its replies."""
        return list(map(transcript_length, self.turns)) if self.turns else self.lengths

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        count = len(self.completions)
        lengths_agree = len(self.lengths) == len(self.verdicts) == len(self.rewards) == count
        if self.turns is not None:
            lengths_agree &= self.lengths == [sum(turn.tokens for turn in turns) for turns in self.turns]
        if not (lengths_agree and all(0 <= candidate < count for candidate in self.chosen)):
            raise ValueError("its lists do not describe the same candidates")
        return self


class MetricsRow(BaseModel, extra="allow"):
    step: int


def append_rows(path: Path, rows: Iterable[BaseModel]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row.model_dump(exclude_none=True)) + "\n" for row in rows)


def require_record(path: Path) -> None:
    if not path.is_file():
        raise UnreadableRecord("This record is missing.", path)
    if path.stat().st_size > MAX_BYTES:
        raise UnreadableRecord("This record is over 8 GiB.", path)


def read_rows(path: Path, kind: type[RowT]) -> Iterator[tuple[int, RowT]]:
    """Yield each row with its line number."""
    require_record(path)
    with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield number, kind.model_validate_json(line)
                except ValidationError as error:
                    first = error.errors()[0]
                    field = "".join(f"{part}: " for part in first["loc"])
                    raise UnreadableRecord(f"This row is malformed: {field}{first['msg']}.", path, number) from error
