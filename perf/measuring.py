"""Run a program for one of these scripts, and measure its memory."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]  # the lines of metrics.jsonl
    peak_gb: float

    def mean(self, name: str) -> float:
        """Average over the steps after the first, which allocates and warms up."""
        return fmean(step[name] for step in self.steps[1:])

    @property
    def step_seconds(self) -> float:
        return self.mean("step_seconds") - self.mean("evaluation_seconds")


def peak_memory_gb(program: Sequence[str], allowed_statuses: Sequence[int] = (0,)) -> float:
    """Run a program on Linux. Return the sum of its processes' peak resident sizes, an upper bound."""
    peaks: dict[int, int] = {}
    with subprocess.Popen(program, stdout=sys.stderr) as child:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.Error, OSError):  # a process may end while it is read
                for process in (root, *root.children(recursive=True)):
                    if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                        peaks[process.pid] = int(found[1]) * 1024
            time.sleep(0.5)
    if child.returncode not in allowed_statuses:
        sys.exit(f"{' '.join(program)} ended with status {child.returncode}.")
    return sum(peaks.values()) / 1e9


def measure_run(program: Sequence[str], overrides: Sequence[str]) -> Run:
    """Run a program that takes config overrides and writes metrics.jsonl in output_dir."""
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_memory_gb([*program, *overrides, f"output_dir={folder}"], allowed_statuses=(0, 1))
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return Run([json.loads(line) for line in lines], peak)


def run_ours(overrides: Sequence[str], benchmark: str = "tiny") -> Run:
    return measure_run([sys.executable, "-m", "reasoning_grpo", "run", benchmark], overrides)
