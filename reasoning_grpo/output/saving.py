"""Save and restore checkpoints on all ranks together."""

import signal
from collections import deque
from pathlib import Path
from typing import Any

from reasoning_grpo import activity
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.errors import RESUME_ADVICE, BadInput, Interrupted, RunFailed, first_line
from reasoning_grpo.models.writing import PORTABLE_WEIGHTS, write_weights
from reasoning_grpo.output.checkpoints import FileChecksums, are_intact, flushed_crc32, newest_whole
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.records import Progress
from reasoning_grpo.training.learner import Learner


class Checkpoints:
    """Every rank calls every method.

    The trainer's state and `Progress` are all there is: the data order, the seeds and the learning
    rate follow from the step.
    """

    def __init__(self, config: Config, folder: RunFolder, job: Job, learner: Learner | None) -> None:
        self._config = config
        self._folder = folder.checkpoints
        self._job = job
        self._learner = learner
        self._signal = 0  # the number of one that asked for a stop

    def restore(self) -> Progress:
        """Load the newest checkpoint that is whole, if there is any. From here on, SIGTERM waits for the next."""
        progress = Progress()
        if published := self._folder.published():
            activity.phase = activity.LOADING
            checkpoint, progress = self._newest_whole(published)
            try:
                if self._learner:
                    self._learner.version = progress.step
                    self._learner.trainer.load(checkpoint)
            except Exception as error:  # a trainer's files may be of any kind
                cause = f"The checkpoint {checkpoint} does not load: {first_line(error)}."
                raise BadInput(cause, "Move it away.") from error
            if self._job.is_main:
                self._folder.set_aside_after(checkpoint)
            activity.phase = "start-up"
        if self._config.system.checkpoint_every:
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._note_signal)
        return progress

    def save_if_due(self, progress: Progress) -> None:
        if every := self._config.system.checkpoint_every:
            (number,) = self._job.everyone.all_reduce_max([self._signal])
            if number or progress.step % every == 0:
                self._save(progress, for_export=False)
            if number:
                name = signal.Signals(int(number)).name
                raise Interrupted(f"Stopped by {name}, after a checkpoint of step {progress.step}.", RESUME_ADVICE)

    def save_last(self, progress: Progress) -> None:
        if self._config.system.keeps_weights:
            self._save(progress, for_export=True)

    def _newest_whole(self, published: list[Path]) -> tuple[Path, Progress]:
        """Share the checksumming among the ranks. Only rank 0 reads a manifest, which under lag holds many samples."""
        channel = self._job.everyone
        everyone = range(channel.ranks)

        def are_all_intact(files: FileChecksums) -> bool:
            mine = channel.scatter({rank: files[rank :: channel.ranks] for rank in everyone}, everyone)
            return channel.all_reduce_sum([not are_intact(mine or [])]) == [0]

        if not self._job.is_main:
            while not are_all_intact([]):
                pass
            return channel.broadcast((Path(), Progress()), everyone)
        checkpoint, manifest = newest_whole(published, are_all_intact)
        channel.broadcast((checkpoint, Progress(manifest.progress.step)), everyone)
        return checkpoint, manifest.progress

    def _save(self, progress: Progress, for_export: bool) -> None:
        job, system, unfinished = self._job, self._config.system, self._folder.unfinished
        activity.phase = activity.SAVING
        try:
            files = self._write(unfinished, for_export)
        except Exception as error:
            self._folder.clear_unfinished()
            raise RunFailed(
                f"The checkpoint of step {progress.step} could not be written: {first_line(error)}.",
                "Check the disk's space. Earlier checkpoints are intact.",
            ) from error
        # Each trainer reads back what it wrote, since a shared file system may not yet show it the others' files.
        mine = {str(path.relative_to(unfinished)): flushed_crc32(path) for path in files}
        parts = job.everyone.gather(mine, range(system.training_ranks))
        if job.is_main:
            checksums = {name: checksum for part in parts for name, checksum in part.items()}
            path = self._folder.publish(self._config.values(), progress, checksums, system.checkpoints_kept)
            print(f"Checkpoint: {path}", flush=True)
        job.barrier()
        activity.phase = "the work after a checkpoint"

    def _write(self, folder: Path, for_export: bool) -> list[Path]:
        if not self._learner:
            return []
        trainer = self._learner.trainer
        folder.mkdir(parents=True, exist_ok=True)
        files = list(trainer.save(folder))
        if for_export and self._config.system.has_custom_trainer:  # `export` runs none of its code
            if self._job.is_main:
                files += write_weights(trainer.weights(), folder / PORTABLE_WEIGHTS)
            else:
                deque(trainer.weights(), maxlen=0)
        return files

    def _note_signal(self, number: int, _: Any) -> None:
        self._signal = number
