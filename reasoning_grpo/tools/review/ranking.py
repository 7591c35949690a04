"""Several scores in one ranked table."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from statistics import geometric_mean

from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.platform_rules import PRECISIONS
from reasoning_grpo.tools.review.score import Score
from reasoning_grpo.tools.review.submission_rules import HYPERPARAMETERS
from reasoning_grpo.tools.review.system_description import accelerators
from reasoning_grpo.tools.review.uncertainty import is_beyond_luck, score_errors
from reasoning_grpo.tools.tables import csv_text

# Sets that differ in one of these did other work, so they are not ranked against each other.
CONTEST = [
    *("submission_benchmark", "submission_division", "rules_version", "target_accuracy"),
    *("model.name", "model_sha256", "train_data_sha256", "eval_data_sha256"),
]


@dataclass(frozen=True)
class Standing:
    rank: int | None  # within its contest; a set that fails has none
    contest: str
    submitter: str
    system: str
    accelerators: str
    runs: int
    minutes: float | None
    interval_low: float | None
    interval_high: float | None
    luck_free_minutes: float | None
    ties_with_above: bool  # the test on their ratio cannot tell them apart

    def cells(self) -> dict[str, str]:
        """As people read it, by heading."""
        return {
            "Rank": str(self.rank or "–"),
            "Benchmark": self.contest,
            "Submitter": self.submitter,
            "System": self.system,
            "Accelerators": self.accelerators,
            "Runs": str(self.runs),
            "Minutes": f"{self.minutes:.2f}" if self.minutes else "none",
            "95% interval": f"{self.interval_low:.2f} to {self.interval_high:.2f}" if self.minutes else "–",
            "Without luck": f"{self.luck_free_minutes:.2f}" if self.luck_free_minutes else "–",
            "Tie": f"tie with {self.rank - 1}" if self.rank and self.ties_with_above else "",
        }


CSV_HEADER = ",".join(f'"{field.name}"' for field in fields(Standing))


def ranked(scores: Sequence[Score]) -> list[tuple[Score, Standing]]:
    contests = defaultdict(list)
    for score in scores:
        contests[repr([score.runs.logs[0].value(key) for key in CONTEST])].append(score)
    table = []
    for rivals in contests.values():
        above: Score | None = None
        for place, score in enumerate(sorted(rivals, key=lambda one: one.minutes or math.inf), 1):
            log, (low, high) = score.runs.logs[0], score.interval or (None, None)
            standing = Standing(
                rank=place if score.minutes else None,
                contest=_contest(log),
                submitter=printable(log.value("submission_org")),
                system=printable(log.value("submission_platform")),
                accelerators=_accelerators(log),
                runs=len(score.runs.scored),
                minutes=score.minutes,
                interval_low=low,
                interval_high=high,
                luck_free_minutes=score.luck_free_minutes,
                ties_with_above=bool(above and score.minutes and not is_slower(score, above)),
            )
            table.append((score, standing))
            above = score
    return table


def is_slower(score: Score, rival: Score) -> bool:
    """Under one recipe, two systems need equally many samples but for luck. So their ratio is that of their paces."""
    ours, theirs = score.runs.logs[0], rival.runs.logs[0]
    learn_alike = all(ours.value(key) == theirs.value(key) for key in (*HYPERPARAMETERS, *PRECISIONS))
    if learn_alike and (paces := score.paces()) and (rival_paces := rival.paces()):
        ratio = geometric_mean(paces) / geometric_mean(rival_paces)
        return is_beyond_luck(ratio, score_errors(paces), score_errors(rival_paces))
    assert score.minutes and rival.minutes
    return is_beyond_luck(score.minutes / rival.minutes, score.errors(), rival.errors())


def as_csv(table: Sequence[Standing]) -> str:
    return f"{CSV_HEADER}\n{csv_text(asdict(standing).values() for standing in table)}"


def _contest(log: Log) -> str:
    division = log.value("submission_division")
    target = f", to {log.value('target_accuracy')}" if division == "open" and log.is_ours else ""
    return printable(f"{log.benchmark} ({division}{target}{f', rules {log.rules_version}' * log.is_ours})")


def _accelerators(log: Log) -> str:
    if not log.first("device"):
        return "not logged"
    if outside := number(log.value("system.engine_devices")):
        return f"{accelerators(log):g}, of which {outside:g} are the engine's own"
    return printable(f"{count:g} × {log.value('device')}") if (count := accelerators(log)) else "none (CPU)"
