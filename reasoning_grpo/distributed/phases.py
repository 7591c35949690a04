"""Measure a step's time by phase, and trace it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from reasoning_grpo import activity
from reasoning_grpo.activity import PHASES, Phase
from reasoning_grpo.distributed.devices import synchronize


class PhaseTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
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
            with torch.profiler.record_function(name):
                yield
            synchronize(self._device)  # or queued kernels would count toward the next phase
        finally:
            self._inside, activity.phase = False, f"the work after {activity.phase}"
            self._seconds[name] += time.perf_counter() - start

    def seconds(self) -> dict[str, float]:
        """Return the time in each phase since `start_step`, and the separately measured wall time as `step`."""
        return {**self._seconds, "step": time.perf_counter() - self._step_start}


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def traced(path: Path | None) -> Iterator[None]:
    """Write a torch.profiler trace of the block, if there is a path for it."""
    if path is None:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
