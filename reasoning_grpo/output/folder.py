"""The layout of a run's folder."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Self

from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import locked, user_path, write_whole
from reasoning_grpo.output.checkpoints import CheckpointFolder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Entry:
    """A file or folder of a fixed name in the run's folder."""

    name: str

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    log = _Entry("result.txt")
    config = _Entry("config.yaml")
    metrics = _Entry("metrics.jsonl")
    versions = _Entry("versions.json")
    memory = _Entry("memory.json")
    energy = _Entry("energy.json")
    report = _Entry("report.html")
    tracebacks = _Entry("traceback.txt")
    revisited = _Entry("revisited.jsonl")  # the final weights' completions of a few of step 1's problems
    passing_weights = _Entry("passing_weights")  # the model that reached the target, in a submission's run
    heartbeats = _Entry(".heartbeats")  # while a job of several nodes runs, and after one that failed

    @classmethod
    def at(cls, output_dir: str) -> Self:
        return cls(user_path(output_dir).absolute())

    @classmethod
    def create(cls, output_dir: str | None, label: str) -> Self:
        """Create `output_dir`, or without one a new folder under results/."""
        try:
            if output_dir:
                cls.at(output_dir).path.mkdir(parents=True, exist_ok=True)
            else:
                Path("results").mkdir(exist_ok=True)
                output_dir = tempfile.mkdtemp(prefix=f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-", dir="results")
                Path(output_dir).chmod(Path("results").stat().st_mode)
        except OSError as error:
            raise BadInput(f"output_dir: cannot create {error.filename}: {error.strerror}. Choose another.") from error
        return cls.at(output_dir)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep out a second run for as long as this process lives."""
        with locked(self.path) as is_ours:
            if not is_ours:
                raise BadInput(f"output_dir: a run is still going in {self.path}. Stop it, or choose another.")
            yield

    @property
    def is_set_up(self) -> bool:
        """The config is the last thing written before the ranks start."""
        return self.config.exists() and self.data.exists

    def require_unused(self, resuming: bool = False) -> None:
        """Refuse a folder that has files. To resume, it may hold the remains of a run that never began."""
        if self.path.is_dir():
            entries = {path.name for path in self.path.iterdir()}
            never_began = self.log.exists() and not self.log.stat().st_size
            if not entries or (
                resuming and never_began and entries <= {"result.txt", "data", ".config.yaml.unfinished"}
            ):
                return
        if self.path.exists():
            hint = ", or add resume=true to go on with its run" if self.is_set_up else ""
            raise BadInput(
                f"output_dir: {self.path} already exists, and is never overwritten. Choose a new folder{hint}."
            )

    @property
    def data(self) -> PreparedData:
        return PreparedData(self.path / "data")

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.path / "checkpoints")

    def power(self, node: int) -> Path:
        return self.path / "power" / f"node_{node}.jsonl"

    def power_log(self, node: int) -> Path:
        return self.path / "power" / f"node_{node}.txt"

    def drop_records_after(self, step: int) -> None:
        self.revisited.unlink(missing_ok=True)
        if self.metrics.exists():
            with self.metrics.open(encoding="utf-8") as lines:
                write_whole(self.metrics, "".join(islice(lines, step)))
        for path in [path for kind in ("jsonl", "json", "safetensors") for path in self.path.glob(f"*/step_*.{kind}")]:
            if int(path.stem.removeprefix("step_")) > step:
                path.unlink()

    def earlier_logs(self) -> list[Path]:
        """Return the logs from before each resume, oldest first."""
        return list(takewhile(Path.exists, map(self.earlier_log, count(1))))

    def console(self, node: int = 0) -> Path:
        return self.path / (f"console_node_{node}.txt" if node else "console.txt")

    def earlier_log(self, attempt: int) -> Path:
        return self.path / f"attempt_{attempt}.txt"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step_{step:06}.jsonl"

    def evaluation(self, step: int) -> Path:
        return self.path / "evals" / f"step_{step:06}.jsonl"

    def rollout_tokens(self, step: int) -> Path:
        return self.path / "rollout_tokens" / f"step_{step:06}.safetensors"

    def evaluation_tokens(self, step: int) -> Path:
        return self.path / "eval_tokens" / f"step_{step:06}.safetensors"

    def trace(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:06}.json"
