"""Estimate how long a review will take, from the sizes of its records and the runs' own times."""

import os
from collections.abc import Sequence
from contextlib import suppress

from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import Log, number
from reasoning_grpo.runtime.output.rows import PreparedRow, UnreadableRecord, read_rows
from reasoning_grpo.tools.review.run_sets import records_of

# From perf/bench_review.py.
RECORD_BYTES_PER_SECOND = 50e6
COMPLETION_SECONDS = 1e-4
ALGEBRA_SECONDS = 8e-3  # per completion of a problem whose answer is not a whole number, on one core
START_SECONDS = 10  # of a job's ranks


def audit_seconds(logs: Sequence[Log]) -> float:
    seconds = 0.0
    for log in logs:
        run, completions = records_of(log), _total(log, "candidates")
        completions += (
            len(log.all("eval_accuracy"))
            * (number(log.value("eval_samples")) or 0)
            * (number(log.value("eval.samples")) or 1)
        )
        with suppress(OSError):
            seconds += sum(path.stat().st_size for path in run.path.glob("*/step_*.jsonl")) / RECORD_BYTES_PER_SECOND
        seconds += completions * (COMPLETION_SECONDS + _symbolic_share(run) * ALGEBRA_SECONDS / (os.cpu_count() or 1))
    return seconds


def replay_seconds(logs: Sequence[Log], last_step: int | None) -> float:
    """Return the time on a system like the runs' own: their training, and a forward pass over every completion."""
    seconds = 0.0
    for log in logs:
        generated, trained = (_total(log, name, last_step) for name in ("generated_tokens", "trained_tokens"))
        seconds += START_SECONDS + _total(log, "training_seconds", last_step) * (1 + generated / max(trained, 1) / 2)
    return seconds


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _total(log: Log, metric: str, last_step: int | None = None) -> float:
    steps = (event.value for event in log.all("tracked_stats")[:last_step] if isinstance(event.value, dict))
    return sum(max(number(metrics.get(metric)) or 0, 0) for metrics in steps)


def _symbolic_share(run: RunFolder) -> float:
    try:
        answers = [row.answer for _, row in read_rows(run.data.file("eval"), PreparedRow)]
    except UnreadableRecord:  # the audit reports it
        return 0
    return sum(not answer.lstrip("-").isdecimal() for answer in answers) / max(len(answers), 1)
