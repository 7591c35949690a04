"""Pick the completions that a report shows. Fixed rules pick them, so they are typical and not the best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.output.log import Log
from reasoning_grpo.output.rows import EvalRow, GroupRow, RowT, UnreadableRecord, read_rows
from reasoning_grpo.records import Turn, Verdict
from reasoning_grpo.tools.review.run_sets import records_of

COMPLETIONS_PER_VERDICT = 2
MAX_CANDIDATES = 16
STEPS_TO_SEARCH = 10  # for a group with advantages


@dataclass(frozen=True)
class Typical:
    """A group's completion of median length, with a summary of the group."""

    text: str
    verdict: Verdict
    tokens: int
    correct: int
    candidates: int
    turns: list[Turn]

    @classmethod
    def of(cls, group: GroupRow) -> "Typical":
        count = len(group.completions)
        median = sorted(range(count), key=group.lengths.__getitem__)[count // 2]
        correct = group.verdicts.count(Verdict.CORRECT)
        text, turns = group.completions[median], group.episodes[median]
        return cls(text, group.verdicts[median], group.lengths[median], correct, count, turns)


@dataclass(frozen=True)
class WorkedGroup:
    step: int
    row: GroupRow
    advantages: dict[int, float]  # of the selected candidates

    @property
    def shown(self) -> list[int]:
        """The candidates to show: the selected ones first."""
        return sorted(range(len(self.row.completions)), key=lambda number: number not in self.advantages)[
            :MAX_CANDIDATES
        ]


@dataclass(frozen=True)
class Examples:
    early_and_late: list[tuple[str, Typical, Typical]]  # each with its question
    group: WorkedGroup | None
    evaluated: list[EvalRow]


def pick_examples(log: Log) -> Examples:
    folder = records_of(log)
    steps = [step for event in log.all("tracked_stats") if type(step := event.metadata.get("step")) is int]
    late = _rows(folder.revisited, GroupRow)
    pairs = zip(_rows(folder.rollouts(1), GroupRow) if late else [], late, strict=False)
    groups = (
        WorkedGroup(step, row, dict(zip(row.chosen, row.advantages, strict=False)))
        for step in reversed(steps[-STEPS_TO_SEARCH:])
        for row in _rows(folder.rollouts(step), GroupRow)
        if any(row.advantages)
    )
    evaluated = _rows(folder.evaluation(steps[-1]), EvalRow) if steps else []
    correct, wrong = [row for row in evaluated if row.correct], [row for row in evaluated if not row.correct]
    return Examples(
        [(first.question, Typical.of(first), Typical.of(last)) for first, last in pairs if first.id == last.id],
        next(groups, None),
        correct[:COMPLETIONS_PER_VERDICT] + wrong[:COMPLETIONS_PER_VERDICT],
    )


def same_problems(logs: Sequence[Log], samples: float) -> list[Examples]:
    """Pick each run's completions of the same problems: the first that only some got right, and then any."""
    runs = []
    for log in logs:
        steps = [
            event.metadata.get("step")
            for event in log.all("eval_accuracy")
            if event.metadata.get("samples_count") == samples
        ]
        rows = _rows(records_of(log).evaluation(steps[0]), EvalRow) if steps and type(steps[0]) is int else []
        runs.append({row.id: row for row in rows})
    with_records = list(filter(None, runs)) or [{}]
    shared = [problem for problem in with_records[0] if all(problem in rows for rows in with_records)]
    disputed = [problem for problem in shared if len({rows[problem].correct for rows in with_records}) > 1]
    shown = list(dict.fromkeys([*disputed[:COMPLETIONS_PER_VERDICT], *shared]))[: COMPLETIONS_PER_VERDICT + 1]
    return [Examples([], None, [rows[problem] for problem in shown if rows]) for rows in runs]


def _rows(path: Path, kind: type[RowT]) -> list[RowT]:
    with suppress(UnreadableRecord, OSError):  # a log may come without its records
        return [row for _, row in read_rows(path, kind)]
    return []
