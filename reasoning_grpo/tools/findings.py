"""What a check finds."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reasoning_grpo.runtime.output.log import Log


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    line: int | None = None
    is_failure: bool = True
    file: Path | None = None  # if it is not the result's own
    step: int | None = None  # if it is about one step's records


@dataclass(frozen=True)
class CheckResult:
    path: Path
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return not any(finding.is_failure for finding in self.findings)

    def lines(self) -> list[str]:
        texts = []
        for finding in self.findings:
            file = "/".join(finding.file.parts[-2:]) if finding.file else self.path.name
            place = f"{file}:{finding.line}" if finding.line else file
            texts.append(printable(f"{place}: {_severity(finding)} [{finding.rule}] {finding.message}"))
        return texts

    def describe(self, title: str = "Check") -> str:
        return "\n  ".join([f"{title}: {'PASSED' if self.passed else 'FAILED'}", *self.lines()])

    def as_json(self) -> dict[str, Any]:
        findings = [
            {
                "file": str(finding.file or self.path),
                "line": finding.line,
                "rule": finding.rule,
                "severity": _severity(finding),
                "message": finding.message,
            }
            for finding in self.findings
        ]
        return {"path": str(self.path), "passed": self.passed, "findings": findings}


def expect(log: Log, key: str, expected: object, rule: str) -> Iterator[Finding]:
    for event in log.all(key):
        if event.value != expected:
            yield Finding(rule, f"{key} is {event.value!r}, not {expected!r}.", event.line)


def printable(text: object) -> str:
    """A submission's text must not be able to drive the terminal or forge a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _severity(finding: Finding) -> str:
    return "error" if finding.is_failure else "warning"
