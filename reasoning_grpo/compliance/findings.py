"""What a check finds."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    line: int | None = None
    is_failure: bool = True


@dataclass(frozen=True)
class CheckResult:
    path: Path
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return not any(finding.is_failure for finding in self.findings)

    def describe(self) -> str:
        lines = [f"Check: {'PASSED' if self.passed else 'FAILED'}"]
        for finding in self.findings:
            place = f"{self.path.name}:{finding.line}" if finding.line else self.path.name
            text = f"  {place}: {'error' if finding.is_failure else 'warning'} [{finding.rule}] {finding.message}"
            # A log's text must not be able to drive the terminal or forge a line.
            lines.append("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))
        return "\n".join(lines)
