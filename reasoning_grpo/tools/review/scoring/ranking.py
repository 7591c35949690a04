"""Rank several scores in one table. Results that hold the same runs get one rank among them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from reasoning_grpo.activity import PHASES
from reasoning_grpo.algorithm.seeds import CHOSEN, stamp
from reasoning_grpo.config.definitions import CALIBRATION_KEYS, shipped_benchmark
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.output.log import Log, number
from reasoning_grpo.tools.display import csv_text
from reasoning_grpo.tools.findings import Finding, printable
from reasoning_grpo.tools.review.rules.system_description import accelerators
from reasoning_grpo.tools.review.scoring.references import FIXED_KEYS
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.review.scoring.uncertainty import is_significantly_slower

# Sets that differ in one of these ran different workloads, so they are not ranked against each other.
CONTEST = [
    *("submission_benchmark", "submission_division", "target_accuracy"),
    *("model.name", "model_sha256", "train_data_sha256", "eval_data_sha256", "eval.first_samples"),
]
MIN_SHARED_TIMES = 3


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


def unrank_copies(scores: Sequence[Score]) -> None:
    """Take the rank from each result that shares a run with a ranked one.

    Only audited results count, since the audit ties a seed to its records. A log's dates prove nothing, so the
    original is the one that the seeds were planned for, or else the one that was given first.
    """
    entrants = [score for score in scores if score.minutes and score.is_audited and not score.unranked_because]
    ranked_runs: dict[str, list[tuple[Log, Score]]] = defaultdict(list)
    for score in sorted(entrants, key=lambda entrant: not _was_planned_for_its_labels(entrant.runs.logs[0])):
        logs = score.runs.logs
        originals = [owner for log in logs for run, owner in ranked_runs[_key(log)] if _is_same_run(log, run)]
        if not originals:
            for log in logs:
                ranked_runs[_key(log)].append((log, score))
            continue
        original, shared = originals[0].runs.logs[0], sum(owner is originals[0] for owner in originals)
        score.unranked_because = printable(
            f"{shared} of its {len(logs)} runs are also those of {original.value('submission_org')}'s system "
            f"{original.value('submission_platform')}. The same runs are ranked only once."
        )
        score.findings.append(Finding("unranked", score.unranked_because, status="warning"))


def _was_planned_for_its_labels(log: Log) -> bool:
    return str(log.value("seed_draw")).endswith(stamp(log.value("submission_org"), log.value("submission_platform")))


def _key(log: Log) -> str:
    return repr([log.value("seed"), log.value("train_data_sha256")])


def _is_same_run(log: Log, other: Log) -> bool:
    """Compare two runs of one seed. If both submitters chose it, honest runs may agree in everything but timing."""
    return _has_random_seed(log) or _has_random_seed(other) or _share_their_times(log, other)


def _has_random_seed(log: Log) -> bool:
    is_closed = log.value("submission_division") == "closed"
    return bool(log.seed_plan and (is_closed or not log.seed_plan.nonce.startswith(CHOSEN)))


def _share_their_times(log: Log, other: Log) -> bool:
    """Test whether about one phase's times, or more, are the same to six digits, apart from a common factor."""
    factors = Counter(
        round(math.log(ours) - math.log(theirs), 6)
        for ours, theirs in zip(_phase_seconds(log), _phase_seconds(other), strict=False)
        if ours > 0 and theirs > 0
    )
    return max(factors.values(), default=0) >= max(MIN_SHARED_TIMES, factors.total() / len(PHASES))


def _phase_seconds(log: Log) -> list[float]:
    return [number(step.value.get(f"{phase}_seconds")) or 0 for step in log.all("tracked_stats") for phase in PHASES]
