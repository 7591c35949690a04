"""Review a round: several packages, with one verdict and one row for each result."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from reasoning_grpo.config.definitions import build_config, consortium_benchmarks, read_definition
from reasoning_grpo.config.loading import load_config
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.secrets import redact
from reasoning_grpo.errors import BadInput, BenchmarkError, HostFault, Interrupted
from reasoning_grpo.files import file_sha256
from reasoning_grpo.tools.findings import CheckResult, Finding, TestRow, brief, printable
from reasoning_grpo.tools.review.assurance import Assurance, assurance_of
from reasoning_grpo.tools.review.audit.run_audit import require_importable
from reasoning_grpo.tools.review.confirmation import Options
from reasoning_grpo.tools.review.host_faults import require_readable, require_sound_host
from reasoning_grpo.tools.review.packages.unpacking import is_archive, unpacked
from reasoning_grpo.tools.review.rules.system_description import read_description
from reasoning_grpo.tools.review.scoring.ranking import Standing, ranked
from reasoning_grpo.tools.review.scoring.references import references_of
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.review.verdicts import Verdict, review_path

MAX_PACKAGES = 1000


@dataclass
class Result:
    """One result of a round, or a package's fault that belongs to none of its results."""

    package: str
    tests: list[TestRow]
    score: Score | None = None
    description: dict[str, str] = field(default_factory=dict)
    assurance: Assurance = field(default_factory=Assurance)
    standing: Standing | None = None
    number: int = 0
    package_sha256: str = ""  # only an archive has one

    @property
    def cause(self) -> str:
        """Return the first failure, which is empty for a result that passed."""
        if not (test := next((test for test in self.tests if test["status"] == "failed"), None)):
            return ""
        subject = Path(test["subject"])
        return f"{test['test']} of {subject.name}: {brief(test)}" if subject.suffix == ".txt" else brief(test)

    @property
    def passed(self) -> bool:
        return not self.cause


@dataclass(frozen=True)
class Round:
    results: list[Result]  # in the order of their ranks
    tests: list[TestRow]


def review_one(path: Path, options: Options) -> list[TestRow]:
    """Review one folder, log or archive, and return its tests."""
    if path.exists():
        require_readable(path)
    with _opened(path) as (folder, names):
        return _rows(review_path(folder, options).tests, names)


def review_round(paths: Sequence[Path], options: Options) -> Round:
    if len(paths) > MAX_PACKAGES:
        raise BadInput(f"These are {len(paths)} packages.", f"Give at most {MAX_PACKAGES}.")
    for index, path in enumerate(paths):
        if not path.exists():
            raise BadInput(f"{path} does not exist.", "Give archives of `package`, or folders.")
        if any(path.samefile(earlier) for earlier in paths[:index]):
            raise BadInput(f"{path} is given twice.", "Give each package once.")
        require_readable(path)
    _require_sound_setup(options)
    results, tests = list[Result](), list[TestRow]()
    for number, path in enumerate(paths, 1):
        print(f"Package {number} of {len(paths)}: {printable(path)}", file=sys.stderr, flush=True)
        try:
            reviewed = _review_package(Path(os.path.abspath(path)), options)  # noqa: PTH100, to keep a link's name
        except HostFault as fault:
            fault.add_detail(f"The round stopped at {printable(path)}, and nothing was published.")
            raise
        digest = file_sha256(path) if path.is_file() and is_archive(path) else ""
        results += [replace(result, package_sha256=digest) for result in reviewed.results]
        tests += reviewed.tests
    for number, result in enumerate(results, 1):
        result.number = number
    by_score = {id(result.score): result for result in results}
    ordered = []
    for score, standing in ranked([result.score for result in results if result.score]):
        by_score[id(score)].standing = standing
        ordered.append(by_score[id(score)])
    return Round([*ordered, *(result for result in results if not result.score)], tests)


def _require_sound_setup(options: Options) -> None:
    """Refuse the reviewer's own mistakes now, or they would be published as every package's fault."""
    require_importable(options.of_replay.reward, options.of_replay.environment)
    if options.of_replay.overrides:
        from reasoning_grpo.launch.host import require_host  # imports torch

        settings = [override for override in options.of_replay.overrides if override.startswith("system")]
        require_host(load_config("puzzle", [*settings, "division=open"]).system)
    for name, path in consortium_benchmarks().items():
        build_config(read_definition(path))
        references_of(name, RULES[RULES_VERSION])


def _review_package(path: Path, options: Options) -> Round:
    """Review one package. Whatever goes wrong with it becomes a failed result, so that the others go on."""
    label = printable(path.name)
    names = {str(path.resolve()): label, str(path): label}  # the reviewer's own folders are never published
    try:
        with _opened(path) as (folder, unpacked_names):
            names |= dict.fromkeys(unpacked_names, label)
            review = review_path(folder, options)
            results = [_result(label, verdict, names) for verdict in review.verdicts]
    except (Interrupted, HostFault):
        raise
    except Exception as error:
        require_sound_host(path, error)
        cause = (
            f"{error.cause} {error.fix}".strip()
            if isinstance(error, BenchmarkError)
            else f"{type(error).__name__}: {error}"
        )
        failure = CheckResult(path, [Finding("package", redact(f"It could not be reviewed. {cause}", []))], "package")
        return Round([Result(label, _rows([failure], names))], _rows([failure], names))
    if not all(test.passed for test in review.tests):
        require_sound_host(path)
    owned = {finding for verdict in review.verdicts for test in verdict.tests for finding in test.failures}
    if unowned := [test for test in review.tests if set(test.failures) - owned]:
        results.append(Result(label, _rows(unowned, names)))
    return Round(results, _rows(review.tests, names))


def _result(label: str, verdict: Verdict, names: dict[str, str]) -> Result:
    runs, tests = verdict.score.runs, list(verdict.tests)
    if not runs.submission:
        finding = Finding("layout", "These runs are no submission, so they may be cherry-picked. Make one with --runs.")
        verdict.score.findings.append(finding)
        tests.append(CheckResult(runs.logs[0].path, [finding], "layout"))
    description = read_description(runs.description) if runs.description else {}
    return Result(label, _rows(tests, names), verdict.score, description, assurance_of(tests, len(runs.logs)))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield the folder to review, and the name to show in place of a temporary one."""
    if not is_archive(path):
        yield path, {}
        return
    with unpacked(path) as folder:
        entries = list(folder.iterdir())
        try:
            yield entries[0] if len(entries) == 1 and entries[0].is_dir() else folder, {str(folder): str(path)}
        except BadInput as error:
            error.cause = error.cause.replace(str(folder), str(path))
            raise


def _rows(tests: Sequence[CheckResult], names: dict[str, str]) -> list[TestRow]:
    def shown(text: str) -> str:
        for name in sorted(names, key=len, reverse=True):
            text = text.replace(name, names[name])
        return text

    return [
        row | {key: shown(row[key]) for key in ("subject", "detail")} | {"findings": list(map(shown, row["findings"]))}
        for row in (test.as_row() for test in tests)
    ]
