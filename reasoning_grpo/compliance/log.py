"""Reading an MLLOG file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reasoning_grpo.errors import BadInput

MARK = ":::MLLOG "
MAX_BYTES = 2**30


@dataclass(frozen=True)
class Event:
    line: int
    time_ms: float
    key: str
    value: Any
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Log:
    path: Path
    events: list[Event]
    broken_lines: list[int]

    def all(self, key: str) -> list[Event]:
        return [event for event in self.events if event.key == key]

    def first(self, key: str) -> Event | None:
        return next((event for event in self.events if event.key == key), None)

    def value(self, key: str) -> Any:
        event = self.first(key)
        return event.value if event else None

    @property
    def succeeded(self) -> bool:
        stop = self.first("run_stop")
        return stop is not None and stop.metadata.get("status") == "success"

    def outcome(self) -> str:
        """One line on a finished run of ours."""
        (start,), (stop,), last = self.all("run_start"), self.all("run_stop"), self.all("eval_accuracy")[-1]
        provisional = "provisional " if self.value("target_provisional") else ""
        seconds = (stop.time_ms - start.time_ms) / 1000
        return (
            f"{'reached' if self.succeeded else 'missed'} the {provisional}target of {self.value('target_accuracy'):g} "
            f"with accuracy {last.value:.3f} after {last.metadata['samples_count']} samples "
            f"in {seconds:.1f} s ({seconds / 60:.2f} min); status {stop.metadata['status']}"
        )


def read_log(path: Path) -> Log:
    """Read a log, or a run folder's. mlperf-logging's parser numbers events, not lines, and raises on some."""
    path = path / "result.txt" if path.is_dir() else path
    if not path.is_file():
        raise BadInput(f"{path} does not exist. Give a run's folder or its result.txt.")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over 1 GiB. Keep only its {MARK}lines.")
    events, broken = [], []
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, 1):
            if MARK in line:
                try:
                    fields = json.loads(line.partition(MARK)[2])
                    metadata = dict(fields["metadata"])
                    events.append(
                        Event(number, float(fields["time_ms"]), str(fields["key"]), fields["value"], metadata)
                    )
                except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                    broken.append(number)
    return Log(path, events, broken)
