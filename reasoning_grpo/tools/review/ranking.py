"""Rank several scores in one table."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.score import Score
from reasoning_grpo.tools.review.system_description import accelerators
from reasoning_grpo.tools.review.uncertainty import is_significantly_slower
from reasoning_grpo.tools.tables import csv_text

# Sets that differ in one of these ran different workloads, so they are not ranked against each other.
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
    ties_with_above: bool  # Welch's test cannot tell their times apart

    def cells(self) -> dict[str, str]:
        """Format the row for display, keyed by column heading."""
        return {
            "Rank": str(self.rank or "–"),
            "Benchmark": self.contest,
            "Submitter": self.submitter,
            "System": self.system,
            "Accelerators": self.accelerators,
            "Runs": str(self.runs),
            "Minutes": f"{self.minutes:.2f}" if self.minutes else "none",
            "95% interval": f"{self.interval_low:.2f} to {self.interval_high:.2f}" if self.minutes else "–",
            "Without seed luck": f"{self.luck_free_minutes:.2f}" if self.luck_free_minutes else "–",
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
        for place, score in enumerate(sorted(rivals, key=lambda rival: rival.minutes or math.inf), 1):
            log, (low, high) = score.runs.logs[0], score.interval or (None, None)
            is_tied = False
            if above and score.minutes:
                is_tied = not is_significantly_slower(score.run_minutes, above.run_minutes)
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
                ties_with_above=is_tied,
            )
            table.append((score, standing))
            above = score
    return table


def as_csv(table: Sequence[Standing]) -> str:
    return f"{CSV_HEADER}\n{csv_text(asdict(standing).values() for standing in table)}"


def _contest(log: Log) -> str:
    division = log.value("submission_division")
    details = [str(division)]
    if log.is_ours:
        if division == "open":
            details.append(f"to {log.value('target_accuracy')}")
        details.append(f"rules {log.rules_version}")
    return printable(f"{log.benchmark} ({', '.join(details)})")


def _accelerators(log: Log) -> str:
    if not log.first("device"):
        return "not logged"
    if outside := number(log.value("system.engine_devices")):
        return f"{accelerators(log):g}, of which {outside:g} belong to the engine server"
    return printable(f"{count:g} × {log.value('device')}") if (count := accelerators(log)) else "none (CPU)"
