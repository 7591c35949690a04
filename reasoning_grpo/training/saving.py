"""When the ranks save and restore, through torch.distributed.checkpoint."""

import pickle
import signal
from typing import Any

import torch.distributed.checkpoint as dcp

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.errors import BadInput, Interrupted, RunFailed
from reasoning_grpo.records import Progress
from reasoning_grpo.runs.checkpoints import read_manifest
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.training.trainer import NoTrainer, Trainer


class Checkpoints:
    """Every rank calls every method.

    The trainer's state and `Progress` are all there is: the data order, the seeds and the learning
    rate follow from the step.
    """

    def __init__(self, config: Config, folder: RunFolder, job: Job, trainer: Trainer | NoTrainer) -> None:
        self._config = config
        self._shelf = folder.checkpoints
        self._job = job
        self._trainer = trainer
        self._terminated = False

    def restore(self) -> Progress:
        """Load the newest checkpoint, if there is one. From here on, SIGTERM waits for the next."""
        progress = Progress()
        if published := self._shelf.published():
            if self._job.leads:  # under lag it holds a step's groups, which no other rank needs
                progress = read_manifest(published[-1]).progress
            self._trainer.version = int(self._job.everyone.total([progress.step])[0])
            progress = Progress(self._trainer.version, progress.next_groups)
            if self._job.trains:
                try:
                    dcp.FileSystemReader(published[-1]).read_metadata()  # `load` would print a traceback first
                    dcp.load(self._trainer.state(), checkpoint_id=published[-1])
                except (pickle.UnpicklingError, EOFError) as error:
                    raise BadInput(f"The checkpoint {published[-1]} does not load: {error}. Move it away.") from error
                except dcp.CheckpointException as error:
                    raise BadInput(f"The checkpoint {published[-1]} does not load: {_cause(error)}") from error
        if self._config.system.checkpoint_every:
            signal.signal(signal.SIGTERM, self._note_termination)
        return progress

    def save_if_due(self, progress: Progress) -> None:
        if every := self._config.system.checkpoint_every:
            (terminated,) = self._job.everyone.most([self._terminated])
            if terminated or progress.step % every == 0:
                self._save(progress)
            if terminated:
                raise Interrupted(
                    f"Stopped by SIGTERM, after a checkpoint of step {progress.step}. "
                    "To go on, repeat the command with resume=true and this output_dir."
                )

    def save_last(self, progress: Progress) -> None:
        if self._config.system.checkpoint_every:
            self._save(progress)

    def _save(self, progress: Progress) -> None:
        job = self._job
        try:
            if job.trains:
                dcp.save(self._trainer.state(), checkpoint_id=self._shelf.unfinished)
        except dcp.CheckpointException as error:
            self._shelf.clear_unfinished()
            raise RunFailed(
                f"The checkpoint of step {progress.step} could not be written: {_cause(error)}. "
                "Check the disk's space. Earlier checkpoints are intact."
            ) from error
        if job.leads:
            path = self._shelf.publish(self._config.values(), progress, self._config.system.checkpoints_kept)
            print(f"Checkpoint: {path}", flush=True)
        job.barrier()

    def _note_termination(self, *_: Any) -> None:
        self._terminated = True


def _cause(error: dcp.CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return str(failure.__context__ or failure).partition("\n")[0]
