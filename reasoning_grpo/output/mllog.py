"""The only module that writes MLLOG events."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from reasoning_grpo.algorithm.seeds import SeedPlan
from reasoning_grpo.config.definitions import definition_sha256
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.config.schema import KEYS, UNLOGGED, Config
from reasoning_grpo.output import folder as run_folder
from reasoning_grpo.verifier import CONTRACT_VERSION


class _Appender(logging.Handler):
    """MLLogger reports a failed write only by logging it, so the failure is kept for its caller."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.failure: OSError | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(record.getMessage() + "\n")
        except OSError as error:
            self.failure = error


class EventLog:
    def __init__(self, path: Path) -> None:
        from mlperf_logging.mllog.mllog import MLLogger  # `bench` and `doctor` run without this package

        self._appender = _Appender(path)
        logger = logging.Logger("mllog")
        logger.addHandler(self._appender)
        # Each event names the file that wrote it. root_dir, a pattern, keeps the host's paths out.
        self._mllog = MLLogger(logger, root_dir=".*(?=/reasoning_grpo/)")

    def point(self, key: str, value: Any, **metadata: Any) -> None:
        self._write(self._mllog.event, key, value, metadata)

    def start(self, name: str, **metadata: Any) -> None:
        self._write(self._mllog.start, f"{name}_start", None, metadata)

    def stop(self, name: str, time_ms: int | None = None, **metadata: Any) -> None:
        self._write(partial(self._mllog.end, time_ms=time_ms), f"{name}_stop", None, metadata)

    def point_at(self, time_ms: float, key: str, value: Any = None, **metadata: Any) -> None:
        self._write(partial(self._mllog.event, time_ms=round(time_ms)), key, value, metadata)

    def seed_plan(self, plan: SeedPlan) -> None:
        self.point("seed_draw", plan.nonce, runs=plan.runs, scored=plan.scored, run=plan.run)

    def describe_run(self, config: Config, config_filename: str) -> None:
        settings = {key.log_name: config.value(name) for name, key in KEYS.items() if name not in UNLOGGED}
        derived = {
            "config_filename": config_filename,
            "run_format_version": run_folder.FORMAT_VERSION,
            "rules_version": RULES_VERSION,
            "verifier_version": CONTRACT_VERSION,
            "devices": config.system.devices,
            "global_batch_size": config.samples_per_step,
            "max_sequence_length": config.max_sequence_length,
            "opt_name": "adamw",
            "opt_learning_rate_decay_schedule": "constant",
            "master_weight_precision": "fp32",
        }
        if definition := definition_sha256(config.benchmark):
            derived["benchmark_sha256"] = definition
        for key, value in (settings | derived).items():
            self.point(key, value)

    def _write(self, method: Any, key: str, value: Any, metadata: dict[str, Any]) -> None:
        method(key, value, metadata, stack_offset=3)
        if self._appender.failure:
            raise self._appender.failure


def write_power_log(path: Path, start_ms: float, readings: Sequence[tuple[float, float]]) -> None:
    """Write one node's log for MLPerf Power. A reading is a time and the watts at the wall, so none is converted."""
    path.unlink(missing_ok=True)
    events = EventLog(path)
    events.point_at(start_ms, "conversion_eff", 1.0)
    events.point_at(start_ms, "power_measurement_start")
    for time_ms, watts in readings:
        events.point_at(time_ms, "power_reading", watts)
    events.point_at(readings[-1][0], "power_measurement_stop")
