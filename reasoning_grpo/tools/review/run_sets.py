"""Find the logs under the paths that a reviewer gives, and group them into sets that are scored together."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean

from reasoning_grpo.config.rules import MIN_RUNS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Log, read_log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.packages.manifest import check_manifest, is_package
from reasoning_grpo.tools.review.packages.unpacking import is_archive

SEARCH_DEPTH = 4
MAX_RUNS = 1000
INTERRUPTED = "interrupted"
SCALING_FILE = "scaling.json"
RESULT = re.compile(r"result_(\d+)\.txt")
RUN = re.compile(r"run_(\d+)")


@dataclass(frozen=True)
class RunSet:
    logs: list[Log]
    folder: Path | None  # holds the result_N.txt files; None for loose runs
    manifest: CheckResult | None = None  # the test of the package that the logs lie in

    @property
    def submission(self) -> Path | None:
        """Return the submission's root, if the folder is ROOT/results/SYSTEM/BENCHMARK."""
        parents = self.folder.resolve().parents if self.folder else ()
        return parents[2] if len(parents) > 2 and parents[1].name == "results" else None

    @property
    def description(self) -> Path | None:
        """Return the place of a submission's system description."""
        if not (self.submission and self.folder):
            return None
        return self.submission / "systems" / f"{self.folder.resolve().parent.name}.json"

    @property
    def has_records(self) -> bool:
        """Test whether any log comes with more than itself. Bare logs can be scored, but not audited."""
        runs = (records_of(log) for log in self.logs if log.is_ours)
        return any(path.exists() for run in runs for path in (run.metrics, run.rollouts(1).parent, run.data.folder))

    def own_part(self, result: CheckResult) -> CheckResult:
        """Narrow a test of a whole package to the findings that bear on this set.

        A fault within one result spares the package's other results. Any other fault of the package fails them all.
        """
        root = self.submission or (self.manifest and self.manifest.path)
        results = {log.parts[-3:-1] for log in root.glob("results/*/*/result_*.txt")} if root else set()
        own = self.folder.resolve().parts[-2:] if self.submission and self.folder else None

        def bears_on_this(finding: Finding) -> bool:
            named = finding.about or _real(finding.file or result.path)
            if not root:
                return any(named == _real(log.path) for log in self.logs)
            if not named.is_relative_to(root):
                return False
            owners = _owners(named.relative_to(root), results)
            return not (own and owners) or own in owners

        return replace(result, findings=list(filter(bears_on_this, result.findings)))

    @property
    def scored(self) -> list[Log]:
        """Return the logs that count: all, unless the seed plan declared that fewer would be scored."""
        plan = self.logs[0].seed_plan
        if plan and MIN_RUNS <= plan.scored < plan.runs == len(self.logs) and self.folder:
            return self.logs[median_window(list(map(minutes_to_target, self.logs)), plan.scored)]
        return self.logs

    @property
    def name(self) -> str:
        benchmark, platform, batch_size, rules = _kind(self.logs[0])
        name = f"{benchmark} on {platform}, batch {batch_size}"
        if self.logs[0].is_ours and not self.logs[0].rules.is_current:
            return f"{name}, under rules version {rules}"
        return name


def find_run_sets(paths: Sequence[Path]) -> list[RunSet]:
    """Make a set of each results folder, and group loose runs by benchmark, system, batch size and rules."""
    found: dict[Path, tuple[Path, Path | None, Path | None]] = {}
    is_package_root, checked_manifest = cache(is_package), cache(check_manifest)
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Give a log, a run's folder or a submission.")
        if is_archive(path):
            raise BadInput(f"{path} is an archive.", "Give it to `reasoning-grpo review`, or unpack it first.")
        if not (here := list(_log_files(path, SEARCH_DEPTH))):
            raise BadInput(f"{path} holds no result.txt or result_N.txt. Give a log, a run's folder or a submission.")
        for file, folder in here:
            parent = file.absolute().parent.resolve()
            is_named_alone = not folder and path in (file, file.parent)  # so the verdict is on this run only
            package = next(filter(is_package_root, [parent] if is_named_alone else [parent, *parent.parents]), None)
            found[file.resolve()] = file, folder, package
    if len(found) > MAX_RUNS:
        raise BadInput(f"These paths hold {len(found)} logs. Give at most {MAX_RUNS} at a time.")
    sets: dict[object, RunSet] = {}
    for file, folder, package in found.values():
        log, manifest = read_log(file), checked_manifest(package) if package else None
        sets.setdefault(folder or (package, _kind(log)), RunSet([], folder, manifest)).logs.append(log)
    return list(sets.values())


def failed_manifests(sets: Sequence[RunSet]) -> list[CheckResult]:
    """Return the failed manifest tests, once per package. Every verdict includes them, so no deletion hides a fault."""
    return list(
        {runs.manifest.path: runs.manifest for runs in sets if runs.manifest and runs.manifest.failures}.values()
    )


def records_of(log: Log) -> RunFolder:
    """Return the run folder that holds a log's records: the folder of result.txt, or run_N for result_N.txt."""
    numbered = RESULT.fullmatch(log.path.name)
    return RunFolder(log.path.with_name(f"run_{numbered[1]}") if numbered else log.path.parent)


def run_number(log: Log, default: int) -> int:
    """Return the N of result_N.txt or run_N, by which a run is known everywhere."""
    numbered = RESULT.fullmatch(log.path.name) or RUN.fullmatch(log.path.absolute().parent.name)
    return int(numbered[1]) if numbered else default


def other_copy(log: Log) -> Path | None:
    """Return run_N/result.txt for result_N.txt, and the reverse, if that file exists."""
    run, numbered = records_of(log), RUN.fullmatch(log.path.absolute().parent.name)
    if RESULT.fullmatch(log.path.name):
        path = run.log
    elif numbered and log.path == run.log:
        path = run.path.absolute().with_name(f"result_{numbered[1]}.txt")
    else:
        return None
    return path if path.is_file() else None


def interrupted_attempts(run: RunFolder) -> list[RunFolder]:
    """Return the folders of a run's interrupted attempts, oldest first."""
    return list(takewhile(lambda attempt: attempt.path.exists(), (attempt_folder(run, number) for number in count(1))))


def attempt_folder(run: RunFolder, number: int) -> RunFolder:
    return RunFolder(run.path.parent / INTERRUPTED / f"{run.path.name}_attempt_{number}")


def _owners(name: Path, results: set[tuple[str, ...]]) -> set[tuple[str, ...]]:
    """Return those of a submission's results, each a system and a benchmark, that a file of it belongs to."""
    match name.parts:
        case ("results", system, benchmark, _, *_) | ("benchmarks", benchmark, "implementations", system, _, *_):
            return results & {(system, benchmark)}
        case ("systems", description):
            return {result for result in results if f"{result[0]}.json" == description}
    return set()


def _real(path: Path) -> Path:
    """Resolve a path, but keep a file that is a link in the folder where it lies."""
    return path.resolve() if path.is_dir() else path.absolute().parent.resolve() / path.name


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
    """Average without the lowest and the highest value. The result is infinite if two values are."""
    return fmean(sorted(values)[1:-1])


def minutes_to_target(log: Log) -> float:
    """Return the time to target, which is infinite for a run that missed the target or was resumed."""
    timed = log.succeeded and not log.first("resumed_from_step")
    return log.seconds / 60 if timed and log.seconds else math.inf


def median_window(minutes: Sequence[float], scored: int) -> slice:
    """Choose the window of `scored` consecutive runs with the median score, or the slower of two."""

    def score(window: slice) -> float:
        return olympic_mean(minutes[window])

    windows = [slice(start, start + scored) for start in range(len(minutes) - scored + 1)]
    return sorted(windows, key=score)[len(windows) // 2]
