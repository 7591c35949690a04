"""From the paths that a reviewer gives to the sets of runs that are scored together."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean

from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import Log, read_log

FEWEST_RUNS = 3
DEEPEST_SEARCH = 4
MAX_RUNS = 1000
INTERRUPTED = "interrupted"
RESULT = re.compile(r"result_(\d+)\.txt")
RUN = re.compile(r"run_(\d+)")


@dataclass(frozen=True)
class RunSet:
    logs: list[Log]
    folder: Path | None  # that of result_N.txt files; None for runs that were given one by one

    @property
    def submission(self) -> Path | None:
        """The root, if the folder is ROOT/results/SYSTEM/BENCHMARK."""
        parents = self.folder.resolve().parents if self.folder else ()
        return parents[2] if len(parents) > 2 and parents[1].name == "results" else None

    @property
    def scored(self) -> list[Log]:
        """All, unless the submission declared in advance that it would score fewer."""
        draw = self.logs[0].seed_draw
        if draw and FEWEST_RUNS <= draw.scored < draw.runs == len(self.logs) and self.folder:
            return self.logs[median_window(list(map(minutes_to_target, self.logs)), draw.scored)]
        return self.logs

    @property
    def name(self) -> str:
        benchmark, platform, batch_size, rules = _kind(self.logs[0])
        earlier = self.logs[0].is_ours and rules != RULES_VERSION
        return f"{benchmark} on {platform}, batch {batch_size}" + (f", under rules version {rules}" if earlier else "")


def find_run_sets(paths: Sequence[Path]) -> list[RunSet]:
    """Runs outside a folder of results are grouped by benchmark, system, batch size and rules."""
    found: dict[Path, tuple[Path, Path | None]] = {}
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Give a log, a run's folder or a submission.")
        if not (here := list(_log_files(path, DEEPEST_SEARCH))):
            raise BadInput(f"{path} holds no result.txt or result_N.txt. Give a log, a run's folder or a submission.")
        found |= {file.resolve(): (file, folder) for file, folder in here}
    if len(found) > MAX_RUNS:
        raise BadInput(f"These paths hold {len(found)} logs. Give at most {MAX_RUNS} at a time.")
    sets: dict[object, RunSet] = {}
    for file, folder in found.values():
        log = read_log(file)
        sets.setdefault(folder or _kind(log), RunSet([], folder)).logs.append(log)
    return list(sets.values())


def records_of(log: Log) -> RunFolder:
    """Beside result.txt, or in run_N beside result_N.txt."""
    numbered = RESULT.fullmatch(log.path.name)
    return RunFolder(log.path.with_name(f"run_{numbered[1]}") if numbered else log.path.parent)


def other_copy(log: Log) -> Path | None:
    """run_N/result.txt for result_N.txt, and the reverse, if it is there."""
    run, numbered = records_of(log), RUN.fullmatch(log.path.absolute().parent.name)
    if RESULT.fullmatch(log.path.name):
        path = run.log
    elif numbered and log.path == run.log:
        path = run.path.absolute().with_name(f"result_{numbered[1]}.txt")
    else:
        return None
    return path if path.is_file() else None


def interrupted_attempts(run: RunFolder) -> list[RunFolder]:
    """Those at one run of a submission, oldest first."""
    return list(takewhile(lambda one: one.path.exists(), (attempt_folder(run, number) for number in count(1))))


def attempt_folder(run: RunFolder, number: int) -> RunFolder:
    return RunFolder(run.path.parent / INTERRUPTED / f"{run.path.name}_attempt_{number}")


def _log_files(path: Path, depth: int) -> Iterator[tuple[Path, Path | None]]:
    if not path.is_dir():
        yield path, None
        return
    entries = sorted(path.iterdir(), key=lambda entry: (len(entry.name), entry.name))  # 2 before 10
    if results := [entry for entry in entries if RESULT.fullmatch(entry.name)]:
        yield from ((result, path) for result in results)
    elif RunFolder(path).log.exists():
        yield RunFolder(path).log, None
    elif depth:
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                yield from _log_files(entry, depth - 1)


def _kind(log: Log) -> tuple[str, str, str, int | None]:
    return log.benchmark, str(log.value("submission_platform")), str(log.value("global_batch_size")), log.rules_version


def olympic_mean(values: Sequence[float]) -> float:
    """Without the lowest and the highest. It is infinite if two are."""
    return fmean(sorted(values)[1:-1])


def minutes_to_target(log: Log) -> float:
    """A run that missed the target, or was resumed, counts as the slowest."""
    timed = log.succeeded and not log.first("resumed_from_step")
    return log.seconds / 60 if timed and log.seconds else math.inf


def median_window(minutes: Sequence[float], scored: int) -> slice:
    """Of all stretches of `scored` runs in a row, the one with the median score. Of two, the slower."""

    def score(window: slice) -> float:
        return olympic_mean(minutes[window])

    windows = [slice(start, start + scored) for start in range(len(minutes) - scored + 1)]
    return sorted(windows, key=score)[len(windows) // 2]
