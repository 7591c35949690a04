"""Check that a submission is complete and in its place.

The rules across runs apply only to ROOT/results/SYSTEM/BENCHMARK/result_N.txt. So whatever belongs to a submission
must be found there, or deleting and renaming files would switch those rules off.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Log, number, read_log
from reasoning_grpo.output.rows import UnreadableRecord
from reasoning_grpo.output.token_records import require_tokens
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.packages import manifest
from reasoning_grpo.tools.review.rules.system_description import read_description, unfilled
from reasoning_grpo.tools.review.run_sets import RUN, RunSet, interrupted_attempts, records_of

LAYOUT = "results/SYSTEM/BENCHMARK/result_N.txt"
MAX_TOKEN_FINDINGS = 3  # per run


def submission_roots(path: Path, sets: Sequence[RunSet]) -> list[Path]:
    """Find the submissions and packages that `path` is, holds or is a part of, however incomplete they are."""
    roots = [runs.submission for runs in sets if runs.submission]
    roots += [runs.manifest.path for runs in sets if runs.manifest]
    if (path / manifest.NAME).exists():
        roots.append(path.resolve())
    if path.is_dir():
        for folder in (path, *sorted(filter(Path.is_dir, path.iterdir()))):
            if any(folder.glob("systems/*.json")) or manifest.is_package(folder):
                roots.append(folder.resolve())
    return list(dict.fromkeys(roots))


def layout_findings(path: Path, sets: Sequence[RunSet], roots: Sequence[Path], for_package: bool) -> Iterator[Finding]:
    for runs in sets:
        if runs.submission and runs.folder:
            yield from _incomplete_runs(runs.logs, runs.folder)
            if for_package or runs.manifest:
                yield from _unfinished_description(runs)
        else:
            yield from _misplaced_runs(path, runs, roots)
    reviewed = {runs.folder.resolve() for runs in sets if runs.folder}
    for root in roots:
        if root.is_relative_to(path.resolve()):  # otherwise the reviewer asked for a part of it
            yield from _unreviewed_results(root, reviewed)


def _misplaced_runs(path: Path, runs: RunSet, roots: Sequence[Path]) -> Iterator[Finding]:
    """Fail runs that belong to a submission, but are not among its results."""
    for log in runs.logs:
        folder = log.path.absolute().parent.resolve()
        if any(folder.is_relative_to(root) for root in roots):
            reason = "lies in a submission"
        elif path in (log.path, log.path.parent) and not runs.folder:  # the reviewer asked for this run alone
            continue
        elif log.first("seed_draw"):
            reason = "was made for a submission"
        elif log.is_ours and (runs.folder or folder.match("results/*/*/run_*")):
            reason = "is named like a submission's"
        else:
            continue
        yield Finding("layout", f"This run {reason}, but its log is not at {LAYOUT}. Put it back.", file=log.path)


def _incomplete_runs(logs: Sequence[Log], folder: Path) -> Iterator[Finding]:
    scored_folders = {records_of(log).path for log in logs}
    for entry in sorted(folder.iterdir()):
        if (numbered := RUN.fullmatch(entry.name)) and entry not in scored_folders:
            yield Finding("layout", f"This run has no result_{numbered[1]}.txt. Keep every run.", file=entry)
    for log in logs:
        run = records_of(log)
        if log.is_ours and not run.log.is_file():
            yield Finding("layout", f"It is missing, so {log.path.name} cannot be compared with it.", file=run.log)
        if log.is_ours and log.rules.records_tokens and run.path.is_dir():
            yield from islice(_missing_tokens(log), MAX_TOKEN_FINDINGS)
        for attempt in interrupted_attempts(run):
            if log.rules.plans_seeds and not _is_attempt_at(attempt, log):
                message = f"This attempt at {run.path.name} lacks its log, or a config with the run's seed."
                yield Finding("layout", message, file=attempt.path)


def _missing_tokens(log: Log) -> Iterator[Finding]:
    """Require the token records, without which a run could never be replayed."""
    run, samples = records_of(log), number(log.value("eval.samples"))
    for event in (*log.all("tracked_stats"), *log.all("eval_accuracy")):
        if type(step := event.metadata.get("step")) is not int or not number(step):  # `check` reports it
            continue
        try:
            if event.key == "eval_accuracy":
                completions = (number(log.value("eval_samples")) or 0) * (samples or 1)
                require_tokens(run.evaluation_tokens(step), completions, with_logprobs=bool(samples))
            elif isinstance(event.value, dict):
                require_tokens(run.rollout_tokens(step), number(event.value.get("candidates")) or 0, with_logprobs=True)
        except UnreadableRecord as error:
            yield Finding("tokens", f"{error} Without it, {run.path.name} cannot be replayed.", file=error.path)


def _unfinished_description(runs: RunSet) -> Iterator[Finding]:
    """Require a completed system description of a result that is handed in."""
    is_required = runs.logs[0].is_ours and runs.logs[0].rules.needs_whole_description
    if is_required and runs.description and (open_fields := unfilled(read_description(runs.description))):
        yield Finding("system", f"A package needs these filled in: {', '.join(open_fields)}.", file=runs.description)


def _is_attempt_at(attempt: RunFolder, log: Log) -> bool:
    try:
        seed, attempt_log = read_yaml_values(attempt.config).get("seed"), read_log(attempt.log)
    except (BadInput, OSError):
        return False
    is_log = attempt_log.first("cache_clear") or not attempt.log.stat().st_size  # it may end before its first event
    return bool(is_log) and seed == log.value("seed")


def _unreviewed_results(root: Path, reviewed: set[Path]) -> Iterator[Finding]:
    folders = sorted(filter(Path.is_dir, root.glob("results/*/*")))
    for folder in folders:
        if folder.resolve() not in reviewed:
            yield Finding("layout", "This folder is hidden or holds no result_N.txt, so it has no result.", file=folder)
    systems = {folder.parent.name for folder in folders}
    for description in sorted(root.glob("systems/*.json")):
        if description.stem not in systems:
            message = f"This system has no results in results/{description.stem}. Add them, or remove the description."
            yield Finding("layout", message, file=description)
