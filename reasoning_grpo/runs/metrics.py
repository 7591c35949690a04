"""A line for each step in metrics.jsonl, on the console and in the trackers. None of it is a time to target."""

import sys
import time
from dataclasses import dataclass

from reasoning_grpo.config import Config
from reasoning_grpo.runs.figures import speed_figures
from reasoning_grpo.runs.folder import RunFolder, append_rows
from reasoning_grpo.runs.trackers import Trackers

Metrics = dict[str, float]


@dataclass(frozen=True)
class Platform:
    """What the ranks turned out to run on."""

    engine: str
    device: str
    precision: str
    engine_precisions: dict[str, str]  # by part, where the engine's is lower
    parallelism: dict[str, int]  # by the log's key
    matmul_tflops: float


class MetricsWriter:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._trackers = Trackers(config, folder)
        self._started = self._matmul_tflops = 0.0

    def introduce(self, platform: Platform) -> None:
        system, self._matmul_tflops = self._config.system, platform.matmul_tflops
        roles = f", of which {system.rollout_ranks} only generate" if system.rollout_ranks else ""
        why = " (chosen by system.engine=auto)" if system.engine == "auto" else ""
        devices = f"{system.ranks} × {platform.device} in {platform.precision}"
        roles += f", and {system.engine_devices} more devices of the engine's own" if system.engine_devices else ""
        print(f"Engine: {platform.engine}{why}, on {devices}{roles}", flush=True)
        if system.has_own_trainer:
            print(f"Trainer: {system.trainer}", flush=True)
        if system.engine_options and platform.engine == "transformers" and not system.has_own_engine:
            print("Warning: the Transformers engine ignores system.engine_options.", file=sys.stderr)

    def start_clock(self) -> None:
        self._started = time.monotonic()

    def write(self, step: int, measured: Metrics, summary: str) -> Metrics:
        """Returns what was measured, with the figures that follow from it."""
        metrics = measured | {"matmul_tflops": self._matmul_tflops}
        metrics |= speed_figures(metrics, self._config.system)
        elapsed = time.monotonic() - self._started
        row = self.position(step) | metrics | {"elapsed_seconds": elapsed}
        append_rows(self._folder.metrics, [row])
        self._trackers.log(step, row)
        clock = f"{int(elapsed // 60)}:{int(elapsed % 60):02}"
        print(f"step {step:3}/{self._config.max_steps}  {summary}  time {clock}", flush=True)
        return metrics

    def position(self, step: int) -> dict[str, int]:
        return {"step": step, "samples_count": step * self._config.samples_per_step}

    def close(self) -> None:
        self._trackers.finish()
