"""Trying system keys for a few steps each, in ranks of their own."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from reasoning_grpo.config import Config, changed, save_config
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.errors import BenchmarkError, Interrupted, RunFailed
from reasoning_grpo.launch.inputs import RUN, Inputs, launch, resolved
from reasoning_grpo.launch.torchrun import require_devices
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.phases import Phase

Changes = dict[str, Any]
PHASES = [phase for phase in get_args(Phase) if phase != "evaluation"]
PROBLEMS = 10_000  # so that a trial does not spend its time reading a large set


@dataclass(frozen=True)
class Trial:
    changes: Changes
    seconds: dict[str, float] = field(default_factory=dict)  # of a step, and of its phases
    peak_gib: float | None = None
    failure: str | None = None


class Trials:
    """Every trial has the same seed, so it does the same work."""

    def __init__(self, config: Config, inputs: Inputs, steps: int, scratch: Path) -> None:
        short = {"division": "open", "max_steps": steps + 1, "eval.first_samples": 2**62, "seed": config.seed or 0}
        self._config = changed(resolved(config), short | {"system.checkpoint_every": 0, "system.profile_steps": ()})
        self._scratch = scratch
        self._count = 0
        self._inputs = Inputs(inputs.model_folder, PreparedData(scratch))
        self._inputs.data.save(
            {"train": inputs.data.load("train")[:PROBLEMS], "eval": inputs.data.load("eval")[:1]}, {}
        )

    def run(self, changes: Changes, seconds_left: float) -> Trial:
        self._count += 1
        folder = RunFolder.create(str(self._scratch / f"trial-{self._count}"), "")
        try:
            with _time_limit(seconds_left):
                self._launch(RUN, changed(self._config, changes), folder)
        except Interrupted:
            raise
        except BenchmarkError as error:
            return Trial(changes, failure=str(error).partition("\n")[0])
        # The first step allocates, compiles and, under lag, generates twice.
        rows = [json.loads(line) for line in folder.metrics.read_bytes().splitlines()[1:]]
        seconds = {"step": fmean(row["step_seconds"] - row["evaluation_seconds"] for row in rows)}
        seconds |= {phase: fmean(row[f"{phase}_seconds"] for row in rows) for phase in PHASES}
        return Trial(changes, seconds, max(json.loads(folder.memory.read_bytes())["peak_gib_by_rank"]))

    def gradient_difference(self, reference: Changes, candidate: Changes) -> tuple[float, float]:
        """How far the two gradients of one batch lie apart, and how far rounding could put them."""
        folder = RunFolder.create(str(self._scratch / "gradients"), "")
        for task, changes in (("save_gradient", reference), ("compare_gradient", candidate)):
            config = changed(self._config, changes)
            trainers = {"system.ranks": config.system.training_ranks, "system.rollout_ranks": 0}
            self._launch(
                f"reasoning_grpo.tuning.gradient:{task}",
                changed(config, trainers | {"system.engine_tensor_parallel": 1}),
                folder,
            )
        result = json.loads((folder.path / "comparison.json").read_bytes())
        return result["difference"], result["tolerance"]

    def _launch(self, task: str, config: Config, folder: RunFolder) -> None:
        require_devices(config.system)
        save_config(config, folder.config)
        with _output_to_stderr():
            launch(task, config, folder, self._inputs)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise RunFailed("The time budget ran out. Raise --minutes.")

    if seconds <= 0:
        expire()
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """The ranks' progress lines must not mix with the table."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
