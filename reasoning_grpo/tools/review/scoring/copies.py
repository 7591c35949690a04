"""Find results that hold the same runs, whatever their labels say, and leave a rank to only one of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from reasoning_grpo.activity import PHASES
from reasoning_grpo.algorithm.seeds import CHOSEN, stamp
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.tools.findings import Finding, printable
from reasoning_grpo.tools.review.scoring.score import Score

MIN_SHARED_TIMES = 3


def unrank_copies(scores: Sequence[Score]) -> None:
    """Take the rank from each result that shares a run with a ranked one.

    Only audited results count, since the audit ties a seed to its records. A log's dates prove nothing, so the
    original is the one that the seeds were drawn for, or else the one that was given first.
    """
    entrants = [score for score in scores if score.minutes and score.is_audited and not score.unranked_because]
    ranked_runs: dict[str, list[tuple[Log, Score]]] = defaultdict(list)
    for score in sorted(entrants, key=lambda entrant: not _was_drawn_for_its_labels(entrant.runs.logs[0])):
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


def _was_drawn_for_its_labels(log: Log) -> bool:
    return str(log.value("seed_draw")).endswith(stamp(log.value("submission_org"), log.value("submission_platform")))


def _key(log: Log) -> str:
    return repr([log.value("seed"), log.value("train_data_sha256")])


def _is_same_run(log: Log, other: Log) -> bool:
    """Compare two runs of one seed. If both submitters chose it, honest runs may agree in everything but timing."""
    return _has_random_seed(log) or _has_random_seed(other) or _share_their_times(log, other)


def _has_random_seed(log: Log) -> bool:
    is_closed = log.value("submission_division") == "closed"
    return bool(log.seed_draw and (is_closed or not log.seed_draw.draw.startswith(CHOSEN)))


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
