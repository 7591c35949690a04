"""Reference convergence points (RCPs): the samples that reference runs needed, by batch size."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

import mlperf_logging
from pydantic import BaseModel, Field

from reasoning_grpo.config import closed, definitions
from reasoning_grpo.config.definitions import consortium_benchmarks
from reasoning_grpo.config.rules import RULES, Rules
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.output.log import Log, logged_config
from reasoning_grpo.tools.review.packages.privacy import masked
from reasoning_grpo.tools.review.rules.mlperf_checker import is_official, rulesets_of
from reasoning_grpo.tools.review.run_sets import MAX_RUNS, MIN_RUNS
from reasoning_grpo.tools.user_files import read_versioned

FORMAT_VERSION = 1
BATCH_SIZES = 3
SEEDS = 2 * MIN_RUNS
MAX_BYTES = 2**26
MAX_POINTS = 64
Count = Annotated[int, Field(gt=0, le=10**15)]
# Fixed keys that calibration may change. The hashes are compared as logged.
LABELS = ("eval.provisional", *definitions.PINS)
FIXED_KEYS = [name for name, key in KEYS.items() if key.kind == "fixed" and name not in LABELS]


class Point(BaseModel):
    global_batch_size: Count
    samples_to_converge: list[Count] = Field(min_length=3, max_length=MAX_RUNS)  # 3 leave an olympic mean
    seeds: list[int] = []
    config: dict[str, Any] = {}  # every key but the seed, with secrets masked


class EarlierDefinition(BaseModel):
    """A definition that a calibration replaced. Submissions that ran under it stay valid."""

    sha256: str | None  # as its runs logged it; None for a shipped one
    config: dict[str, Any]


class References(BaseModel):
    format_version: int
    benchmark: str
    rules_version: int = 1  # of the runs that made them
    identity: dict[str, Any] = {}
    points: list[Point] = Field(min_length=1, max_length=MAX_POINTS)
    earlier_definitions: list[EarlierDefinition] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        fix = "Give one that `reasoning-grpo rcp` wrote."
        return read_versioned(path, cls.model_validate, FORMAT_VERSION, MAX_BYTES, "an RCP file", fix)

    @property
    def rules(self) -> Rules | None:
        """Return the rules of the reference runs, or None if they are from a later release."""
        return RULES.get(self.rules_version)

    def shortcomings(self) -> list[str]:
        """List where the references have fewer runs or batch sizes than MLPerf requires."""
        shortcomings = [
            f"batch {point.global_batch_size} has {len(point.samples_to_converge)} of {SEEDS} runs"
            for point in self.points
            if len(point.samples_to_converge) < SEEDS
        ]
        if len(self.points) < BATCH_SIZES:
            shortcomings.append(f"there are {len(self.points)} of {BATCH_SIZES} batch sizes")
        return shortcomings

    def mismatches(self, log: Log) -> list[str]:
        """List the keys in which the log's recipe differs from that of the reference runs."""
        if is_official(log):
            return [] if log.benchmark == self.benchmark else ["benchmark"]
        config, reference = logged_config(log), definitions.build_config(self.points[0].config)
        fixed = [
            name
            for name in closed.fixed_differences(config, reference)
            if name not in LABELS and masked(name, config.value(name)) != reference.value(name)
        ]
        differing = fixed + [key for key, value in self.identity.items() if log.value(key) != value]
        if self.rules in log.rules.earlier:  # they serve until there are newer ones
            return [key for key in differing if key != "verifier_version"]
        if self.rules != log.rules:
            differing.append("rules_version")
        return differing


def shipped_references(log: Log) -> References | None:
    """Find the RCPs of a closed run's benchmark. The logged name is compared, and never used as a path."""
    if log.value("submission_division") != "closed":
        return None
    if is_official(log):
        return official_references(log.benchmark, rulesets_of(log.benchmark)[0])
    return references_of(log.benchmark, log.rules)


def references_of(benchmark: str, rules: Rules) -> References | None:
    """Return the RCPs that were made under these rules, or else the newest earlier ones."""
    files = [path.with_suffix(".json") for path in consortium_benchmarks().values()]
    files += [*definitions.CONFIGS.glob("rcps/*.json"), *definitions.CONFIGS.glob("earlier_rules/*/*.json")]
    candidates = [References.read(path) for path in files if path.stem == benchmark and path.exists()]
    return next((found for made in (rules, *rules.earlier) for found in candidates if found.rules == made), None)


def official_references(benchmark: str, ruleset: str) -> References:
    """Load mlperf-logging's RCPs without validation, since some count fractional epochs."""
    file = Path(mlperf_logging.__file__).with_name("rcp_checker") / f"training_{ruleset}" / f"rcps_{benchmark}.json"
    points = [
        Point.model_construct(
            global_batch_size=point["BS"],
            samples_to_converge=point.get("samples to converge") or point["Epochs to converge"],
        )
        for point in json.loads(file.read_bytes()).values()
    ]
    return References(format_version=FORMAT_VERSION, benchmark=benchmark, points=points)
