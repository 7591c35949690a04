"""Sort a submission's files into those that its package holds, and those that it leaves out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.data import prepared
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.review.audit.power import power_folder
from reasoning_grpo.tools.review.audit.run_audit import logged_attempts
from reasoning_grpo.tools.review.packages.implementation import source_files, source_folder
from reasoning_grpo.tools.review.run_sets import SCALING_FILE, RunSet, find_run_sets, interrupted_attempts, records_of

MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class Contents:
    top: str  # the archive's only top-level folder, named after the organisation
    files: list[Path]
    verbatim: set[Path]  # those among them that are known by their hashes, so that they are never rewritten
    left_out: list[Path]  # a folder stands for everything in it


def package_contents(root: Path, with_weights: bool = False) -> Contents:
    sets = find_run_sets([root])
    if any(runs.submission != root.resolve() for runs in sets):
        raise BadInput(f"{root} is not the root of one submission.", "Give the output_dir of `run --runs`.")
    files = {*root.glob("README*"), *source_files(root / "benchmarks").values()}
    verbatim: set[Path] = set()
    for runs in sets:
        assert runs.folder
        system = runs.folder.parent
        files |= {root / "systems" / f"{system.name}.json", runs.folder / SCALING_FILE}
        files |= {*system.glob("README*"), *runs.folder.glob("README*")}
        files |= {path for log in runs.logs for path in _run_files(log)}
        verbatim |= set(source_files(source_folder(runs.folder)).values())
        if with_weights:
            verbatim |= {path for log in runs.logs for path in records_of(log).passing_weights.glob("[!.]*")}
    shipped = {path for path in files | verbatim if path.is_file()}
    folders = {folder for path in shipped for folder in path.parents}
    return Contents(_top_folder(sets), sorted(shipped), verbatim, list(_left_out(root, shipped, folders)))


def _run_files(log: Log) -> Iterator[Path]:
    """Yield the places of one run's files. Records count only for the steps that its logs hold."""
    run = records_of(log)
    yield from (log.path, run.log, run.config, run.versions, run.metrics, run.memory, run.energy, *run.earlier_logs())
    yield from (run.data.folder / name for name in prepared.FILES)
    for pattern in ("node_*.txt", "sw_*.txt"):
        yield from power_folder(log).glob(pattern)
    yield from (path for path in run.path.glob("power/*") if re.fullmatch(r"node_\d+\.(txt|jsonl)", path.name))
    for attempt in interrupted_attempts(run):
        yield from (attempt.log, attempt.config)
    for event in (event for attempt, _ in logged_attempts(log) for event in attempt.events):
        if type(step := event.metadata.get("step")) is int and abs(step) < 2**63:
            if event.key == "tracked_stats":
                yield from (run.rollouts(step), run.rollout_tokens(step))
            elif event.key in ("eval_accuracy", "initial_accuracy"):
                yield from (run.evaluation(step), run.evaluation_tokens(step))


def _left_out(folder: Path, shipped: set[Path], folders: set[Path]) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry in folders:
            yield from _left_out(entry, shipped, folders)
        elif entry not in shipped:
            yield entry


def _top_folder(sets: Sequence[RunSet]) -> str:
    names = sorted({str(runs.logs[0].value("submission_org")) for runs in sets})
    if len({name.strip().casefold() for name in names}) > 1:
        cause = f"A package is one organisation's, and these results are from {', '.join(map(repr, names))}."
        raise BadInput(cause, "Give each organisation its own output_dir.")
    return re.sub(r"[^\w.+-]+", "_", names[0])[:MAX_NAME_LENGTH].strip("._-") or "unnamed"
