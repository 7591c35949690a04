"""Read an MLLOG file."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from reasoning_grpo.algorithm.seeds import SeedPlan
from reasoning_grpo.config.definitions import build_config
from reasoning_grpo.config.rules import RULES, RULES_VERSION, Rules
from reasoning_grpo.config.schema import KEYS, Config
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
class Evaluation:
    samples: float
    minutes: float  # until its weights were made
    accuracy: float

    def __str__(self) -> str:
        return f"{self.minutes:.2f} min for {self.samples:.0f} samples, with accuracy {self.accuracy:.3f}"


def number(value: Any) -> float | None:
    """Return a logged value, if it is a number of any plausible size."""
    return value if type(value) in (int, float) and abs(value) < 1e18 else None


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

    def line(self, key: str) -> int | None:
        event = self.first(key)
        return event.line if event else None

    @property
    def benchmark(self) -> str:
        return str(self.value("submission_benchmark") or "unknown")

    @property
    def rules_version(self) -> int | None:
        """Return the logged version, or None if it is no integer. The first release did not log it."""
        version = self.value("rules_version") if self.first("rules_version") else 1
        return version if type(version) is int else None

    @cached_property
    def rules(self) -> Rules:
        """Return the rules that the run is judged by. An unknown version gets the newest, and fails `check`."""
        return RULES.get(self.rules_version or 0, RULES[RULES_VERSION])

    @property
    def has_known_rules(self) -> bool:
        return self.rules_version in RULES

    @property
    def is_ours(self) -> bool:
        return self.first("run_format_version") is not None

    @property
    def seed_plan(self) -> SeedPlan | None:
        """Return the seed plan of a run that was made for a submission, if it is well formed."""
        event = self.first("seed_draw")
        counts: Any = [event.metadata.get(name) for name in ("runs", "scored", "run")] if event else [None]
        return SeedPlan(str(self.value("seed_draw")), *counts) if all(type(count) is int for count in counts) else None

    @property
    def seconds(self) -> float | None:
        start, stop = self.first("run_start"), self.first("run_stop")
        return (stop.time_ms - start.time_ms) / 1000 if start and stop and stop.time_ms > start.time_ms else None

    def curve(self) -> list[Evaluation]:
        """Return the well-formed evaluations. In official MLPerf benchmarks, the metric may be a loss."""
        start, points, is_fraction = self.first("run_start"), [], self.is_ours
        # MLPerf's offline evaluations come long after their weights. The first of these events dates the weights.
        made_ms: dict[float | None, float] = {}
        for event in self.events:
            if event.key in ("weights_update", "tracked_stats", "block_stop", "run_stop", "eval_accuracy"):
                samples = number(event.metadata.get("samples_count"))
                made_ms[samples] = min(event.time_ms, made_ms.get(samples, event.time_ms))
        for event in self.all("eval_accuracy"):
            samples, accuracy = number(event.metadata.get("samples_count")), number(event.value)
            if start and samples and accuracy is not None and (0 <= accuracy <= 1 or not is_fraction):
                points.append(Evaluation(samples, (made_ms[samples] - start.time_ms) / 60_000, accuracy))
        return points

    @property
    def initial_accuracy(self) -> float | None:
        return number(self.value("initial_accuracy"))

    def first_evaluation(self) -> Evaluation | None:
        """Return a closed run's first scheduled evaluation. Its time compares systems even if the target is missed."""
        if not self.is_ours or self.value("submission_division") != "closed" or self.first("resumed_from_step"):
            return None
        try:
            config = logged_config(self)
        except BadInput:
            return None
        samples = config.next_evaluation(after=0) * config.samples_per_step
        return next((point for point in self.curve() if point.samples == samples), None)

    @property
    def succeeded(self) -> bool:
        stop = self.first("run_stop")
        return stop is not None and stop.metadata.get("status") == "success"

    @property
    def has_fixed_budget(self) -> bool:
        event = self.first("target_accuracy")
        return self.is_ours and event is not None and event.value is None

    @property
    def ended_as_planned(self) -> bool:
        """Test whether the run reached its target, or had none and completed its budget."""
        stop = self.first("run_stop")
        return self.succeeded or bool(stop and self.has_fixed_budget and stop.metadata.get("status") == "completed")

    def outcome(self) -> str:
        """Summarize a finished run of ours in one line."""
        (stop,), last, seconds = self.all("run_stop"), self.all("eval_accuracy")[-1], self.seconds or 0
        since = " since it was resumed" if self.first("resumed_from_step") else ""
        provisional = "provisional " if self.value("target_provisional") else ""
        ending = f"completed its {self.value('max_steps')} steps"
        if not self.has_fixed_budget:
            verb = "reached" if self.succeeded else "missed"
            ending = f"{verb} the {provisional}target of {self.value('target_accuracy'):g}"
        return (
            f"{ending} with accuracy {last.value:.3f} after {last.metadata['samples_count']} samples "
            f"in {seconds:.1f} s ({seconds / 60:.2f} min){since}; status {stop.metadata['status']}"
        )


def logged_config(log: Log) -> Config:
    return build_config({name: log.value(key.log_name) for name, key in KEYS.items() if log.first(key.log_name)})


def read_log(path: Path) -> Log:
    """Read a log, or a run folder's. mlperf-logging's parser numbers events, not lines, and raises on some."""
    path = path / "result.txt" if path.is_dir() else path
    if not path.is_file():
        raise BadInput(f"{path} does not exist. Give a run's folder or its result.txt.")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over 1 GiB. Keep only its {MARK}lines.")
    events, broken = [], []
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        for line_number, line in enumerate(file, 1):
            if MARK in line:
                try:
                    fields = json.loads(line.partition(MARK)[2])
                    time_ms: Any = number(fields["time_ms"])
                    key, metadata = str(fields["key"]), dict(fields["metadata"])
                    events.append(Event(line_number, float(time_ms), key, fields["value"], metadata))
                except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                    broken.append(line_number)
    return Log(path, events, broken)
