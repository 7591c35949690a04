"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "skipped", "failed"]


@dataclass(frozen=True)
class Row:
    name: str
    status: Status
    detail: str
    fix: str = ""
