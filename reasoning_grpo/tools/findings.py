"""The result types of every check, audit and diagnosis."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from reasoning_grpo.output.log import Log

Status = Literal["passed", "warning", "skipped", "failed"]  # in order of severity
TestRow = dict[str, Any]  # one test of a review, as --json gives it


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    line: int | None = None
    status: Status = "failed"
    file: Path | None = None  # if it differs from the path of its CheckResult
    step: int | None = None  # if it concerns one step's records
    fix: str = ""
    about: Path | None = None  # the file that the message names, if it is not where the finding lies

    @property
    def is_failure(self) -> bool:
        return self.status == "failed"

    @property
    def severity(self) -> str:
        """Return the status in the words of a compiler's diagnostics."""
        return "error" if self.is_failure else self.status


@dataclass(frozen=True)
class CheckResult:
    """The findings of one test of one file or folder."""

    path: Path
    findings: list[Finding]
    test: str = ""  # its name in a review
    summary: str = ""  # what a passed test measured
    counts: dict[str, int] = field(default_factory=dict)  # the same, for adding up over runs
    evidence: str = ""  # the kind that a replay had

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_failure]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def status(self) -> Status:
        """Return the outcome of the test as a whole, which a warning does not change."""
        status = worst(self.findings).status if self.findings else "passed"
        return "passed" if status == "warning" else status

    def line(self, finding: Finding) -> str:
        file = "/".join(finding.file.parts[-2:]) if finding.file else self.path.name
        place = f"{file}:{finding.line}" if finding.line else file
        return printable(f"{place}: {finding.severity} [{finding.rule}] {finding.message}")

    def lines(self) -> list[str]:
        return [self.line(finding) for finding in self.findings]

    def describe(self, title: str = "Check") -> str:
        return "\n  ".join([f"{title}: {'PASSED' if self.passed else 'FAILED'}", *self.lines()])

    def as_row(self) -> TestRow:
        """Describe this as one test of a review."""
        detail, findings = self.summary, self.lines()
        if self.failures:
            detail = self.line(self.failures[0])
        elif self.status == "skipped":
            detail, findings = worst(self.findings).message, []
        return {
            "test": self.test,
            "subject": str(self.path),
            "status": self.status,
            "detail": detail,
            "findings": findings,
        }

    def as_json(self) -> dict[str, Any]:
        findings = [
            {
                "file": str(finding.file or self.path),
                "line": finding.line,
                "rule": finding.rule,
                "severity": finding.severity,
                "message": finding.message,
            }
            for finding in self.findings
        ]
        return {"path": str(self.path), "passed": self.passed, "findings": findings}


def brief(test: TestRow, line: str | None = None) -> str:
    """Return a test's detail, or another of its lines, without a place that only repeats the test's subject."""
    return (line or test["detail"]).removeprefix(f"{Path(test['subject']).name}: ")


def skipped(test: str, path: Path, reason: str) -> CheckResult:
    return CheckResult(path, [Finding(test, reason, status="skipped")], test)


def worst(findings: Iterable[Finding]) -> Finding:
    """Return the first finding of the highest severity."""
    return max(findings, key=lambda finding: get_args(Status).index(finding.status))


def expect(log: Log, key: str, expected: object, rule: str) -> Iterator[Finding]:
    for event in log.all(key):
        if event.value != expected:
            yield Finding(rule, f"{key} is {event.value!r}, not {expected!r}.", event.line)


def printable(text: object) -> str:
    """Escape control characters, so that a submission's text cannot drive the terminal or forge a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))
