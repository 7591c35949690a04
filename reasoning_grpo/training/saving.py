"""When the ranks save and restore, through torch.distributed.checkpoint."""

import pickle
import signal
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from reasoning_grpo import activity
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.errors import RESUME_ADVICE, BadInput, Interrupted, RunFailed, first_line
from reasoning_grpo.records import Progress
from reasoning_grpo.runs.checkpoints import DamagedCheckpoint, crc32
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.training.trainer import NoTrainer, Trainer


class Checkpoints:
    """Every rank calls every method.

    The trainer's state and `Progress` are all there is: the data order, the seeds and the learning
    rate follow from the step.
    """

    def __init__(self, config: Config, folder: RunFolder, job: Job, trainer: Trainer | NoTrainer) -> None:
        self._config = config
        self._folder = folder.checkpoints
        self._job = job
        self._trainer = trainer
        self._signal = 0  # the number of one that asked for a stop

    def restore(self) -> Progress:
        """Load the newest checkpoint that is whole, if there is any. From here on, SIGTERM waits for the next."""
        job, progress = self._job, Progress()
        if published := self._folder.published():
            checkpoint, progress = self._newest_whole(published[-1])
            self._trainer.version = progress.step
            if job.trains:
                try:
                    dcp.FileSystemReader(checkpoint).read_metadata()  # `load` would print a traceback first
                    dcp.load(self._trainer.state(), checkpoint_id=checkpoint)
                except (pickle.UnpicklingError, EOFError) as error:
                    raise BadInput(f"The checkpoint {checkpoint} does not load: {error}. Move it away.") from error
                except dcp.CheckpointException as error:
                    raise BadInput(f"The checkpoint {checkpoint} does not load: {_cause(error)}") from error
            if job.leads:
                self._folder.set_aside_after(checkpoint)
        if self._config.system.checkpoint_every:
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._note_termination)
        return progress

    def _newest_whole(self, newest: Path) -> tuple[Path, Progress]:
        """The ranks share the reading. Only the first reads a manifest, which under lag holds many answers."""
        job, everyone = self._job, range(self._job.everyone.ranks)
        candidates = self._folder.readable() if job.leads else iter(())
        while True:
            checkpoint, manifest = next(candidates, (None, None))
            sums = list(manifest.file_crc32.items()) if manifest else []
            offers = {
                rank: (checkpoint, manifest.progress.step, sums[rank :: len(everyone)]) if manifest else None
                for rank in everyone
            }
            if not (offer := job.everyone.scatter(offers, everyone)):
                raise DamagedCheckpoint.at(newest)
            path, step, own = offer
            assert path
            if job.everyone.total([sum(crc32(path / name) != checksum for name, checksum in own)]) == [0]:
                return path, manifest.progress if manifest else Progress(step)

    def save_if_due(self, progress: Progress) -> None:
        if every := self._config.system.checkpoint_every:
            (number,) = self._job.everyone.most([self._signal])
            if number or progress.step % every == 0:
                self._save(progress)
            if number:
                name = signal.Signals(int(number)).name
                raise Interrupted(f"Stopped by {name}, after a checkpoint of step {progress.step}.", RESUME_ADVICE)

    def save_last(self, progress: Progress) -> None:
        if self._config.system.keeps_weights:
            self._save(progress)

    def _save(self, progress: Progress) -> None:
        job, activity.phase = self._job, "saving a checkpoint"
        try:
            if job.trains:
                dcp.save(self._trainer.state(), checkpoint_id=self._folder.unfinished)
        except dcp.CheckpointException as error:
            self._folder.clear_unfinished()
            raise RunFailed(
                f"The checkpoint of step {progress.step} could not be written: {_cause(error)}. "
                "Check the disk's space. Earlier checkpoints are intact."
            ) from error
        # Each trainer reads back what it wrote, since a shared file system may not yet show it the others' files.
        own = [f"__{job.rank}_*", *[".metadata"] * job.leads] if job.trains else []
        files = [path for pattern in own for path in self._folder.unfinished.glob(pattern)]
        parts = job.everyone.collect(
            {path.name: crc32(path) for path in files}, range(self._config.system.training_ranks)
        )
        if job.leads:
            checksums = {name: checksum for part in parts for name, checksum in part.items()}
            path = self._folder.publish(
                self._config.values(), progress, checksums, self._config.system.checkpoints_kept
            )
            print(f"Checkpoint: {path}", flush=True)
        job.barrier()

    def _note_termination(self, number: int, _: Any) -> None:
        self._signal = number


def _cause(error: dcp.CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return first_line(failure.__context__ or failure)
