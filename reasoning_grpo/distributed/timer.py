"""Measure a step's time by phase, and trace it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from reasoning_grpo import activity
from reasoning_grpo.activity import PHASES, Phase
from reasoning_grpo.distributed.devices import synchronize


class PhaseTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.traces: dict[int, Path] = {}  # where this rank writes a trace, by step
        self._inside = False
        self.start_step()

    def start_step(self) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)
        self._compiled_before = _compiled_graphs()
        self._step_start = time.perf_counter()

    @property
    def compilations(self) -> int:
        return _compiled_graphs() - self._compiled_before

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """The outermost phase gets the time, so generating during an evaluation counts once."""
        if self._inside:
            yield
            return
        self._inside, start, activity.phase = True, time.perf_counter(), name.replace("_", " ")
        try:
            with self._range(name):
                yield
            synchronize(self._device)  # or queued kernels would count toward the next phase
        finally:
            self._inside, activity.phase = False, f"the work after {activity.phase}"
            self._seconds[name] += time.perf_counter() - start

    @contextmanager
    def traced(self, step: int) -> Iterator[None]:
        """Mark a step for profilers, and write a torch.profiler trace of it if one is wanted."""
        path = self.traces.get(step)
        with torch.profiler.profile() if path else nullcontext() as profiler, self._range(f"step {step}"):
            yield
        if path and profiler:
            path.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))

    @contextmanager
    def _range(self, name: str) -> Iterator[None]:
        """Name a span of time for torch.profiler, and through NVTX for Nsight Systems."""
        nvtx = torch.cuda.nvtx.range(name) if self._device.type == "cuda" else nullcontext()
        with nvtx, torch.profiler.record_function(name):
            yield

    def seconds(self) -> dict[str, float]:
        """Return the time in each phase since `start_step`, and the separately measured wall time as `step`."""
        return {**self._seconds, "step": time.perf_counter() - self._step_start}


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
