"""Rank several scores in one table."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from reasoning_grpo.config.definitions import CALIBRATION_KEYS, shipped_benchmark
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.rules.system_description import accelerators
from reasoning_grpo.tools.review.scoring.copies import unrank_copies
from reasoning_grpo.tools.review.scoring.references import FIXED_KEYS
from reasoning_grpo.tools.review.scoring.score import Score
from reasoning_grpo.tools.review.scoring.uncertainty import is_significantly_slower
from reasoning_grpo.tools.tables import csv_text

# Sets that differ in one of these ran different workloads, so they are not ranked against each other.
CONTEST = [
    *("submission_benchmark", "submission_division", "target_accuracy"),
    *("model.name", "model_sha256", "train_data_sha256", "eval_data_sha256", "eval.first_samples"),
]


@dataclass(frozen=True)
class Standing:
    rank: int | None  # within its contest; a set that fails or is listed apart has none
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
    audited: bool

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
            "Records": "audited" if self.audited else "not audited",
            "Tie": f"tie with {self.rank - 1}" if self.rank and self.ties_with_above else "",
        }


CSV_HEADER = ",".join(f'"{field.name}"' for field in fields(Standing))
CSV_START = '"rank","contest","submitter",'  # as every release wrote it


def ranked(scores: Sequence[Score]) -> list[tuple[Score, Standing]]:
    """Order each contest's sets. Those without a rank come last."""
    unrank_copies(scores)
    contests = defaultdict(list)
    for score in scores:
        contests[contest_key(score)].append(score)
    table = []
    for rivals in contests.values():
        # Bare logs are ranked only among themselves, or deleting its records would rescue a set that fails its audit.
        needs_audit = any(rival.is_audited for rival in rivals)
        entrants, others = list[Score](), list[Score]()
        for score in sorted(rivals, key=lambda rival: rival.minutes or math.inf):
            competes = score.minutes and not score.unranked_because and (score.is_audited or not needs_audit)
            (entrants if competes else others).append(score)
        for place, score in enumerate(entrants):
            is_tied = place > 0 and not is_significantly_slower(score.run_minutes, entrants[place - 1].run_minutes)
            table.append((score, _standing(score, place + 1, is_tied)))
        table += [(score, _standing(score, None, False)) for score in others]
    return table


def contest_key(score: Score) -> str:
    """Identify the workload. A new version of the rules leaves it alone, unless it changes the recipe or the clock."""
    log, recipe = score.runs.logs[0], []
    is_closed = log.is_ours and log.value("submission_division") == "closed"
    if is_closed and (definition := shipped_benchmark(log.benchmark, log.rules.version)):
        recipe = [definition.value(name) for name in FIXED_KEYS if name not in CALIBRATION_KEYS]
    return repr([log.rules.comparable_since, *recipe, *map(log.value, CONTEST)])


def _standing(score: Score, rank: int | None, is_tied: bool) -> Standing:
    log, (low, high) = score.runs.logs[0], score.interval or (None, None)
    return Standing(
        rank=rank,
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
        audited=score.is_audited,
    )


def as_csv(table: Sequence[Standing]) -> str:
    return f"{CSV_HEADER}\n{csv_text(asdict(standing).values() for standing in table)}"


def _contest(log: Log) -> str:
    division = log.value("submission_division")
    details = [str(division)]
    if log.is_ours:
        if division == "open":
            details.append(f"to {log.value('target_accuracy')}")
        if log.rules.comparable_since != RULES[RULES_VERSION].comparable_since:
            details.append(f"rules {log.rules_version}")
    return printable(f"{log.benchmark} ({', '.join(details)})")


def _accelerators(log: Log) -> str:
    if not log.first("device"):
        return "not logged"
    if outside := number(log.value("system.engine_devices")):
        return f"{accelerators(log):g}, of which {outside:g} belong to the engine server"
    return printable(f"{count:g} × {log.value('device')}") if (count := accelerators(log)) else "none (CPU)"
