"""Builds a rank's stages and sets them to work."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.job import Job, join_job
from reasoning_grpo.distributed.layout import EngineLayout, engine_layout
from reasoning_grpo.loop import train_to_target
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.rollout.engine import EngineSetup, start_engine
from reasoning_grpo.rollout.sampler import Sampler
from reasoning_grpo.rollout.workers import PeerGrading, Workers
from reasoning_grpo.runs.folder import RunFolder, append_rows, evaluation_rows
from reasoning_grpo.runs.journal import Journal, WritingJournal
from reasoning_grpo.runs.phases import PhaseTimer
from reasoning_grpo.training.saving import Checkpoints
from reasoning_grpo.training.trainer import NoTrainer, Trainer
from reasoning_grpo.verifier.grading import Verifier


def run(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _rollout_stages(config, model_folder, for_training=True) as (job, workers, timer):
        workers.sleep()
        trainer = Trainer(config, model_folder, job) if job.trains else NoTrainer()
        checkpoints = Checkpoints(config, folder, job, trainer)
        start = checkpoints.restore()
        workers.publish(trainer.weights(), version=start.step)  # so that the first step's guard tests the sync

        journal = WritingJournal(config, folder) if job.leads else Journal()
        device = torch.cuda.get_device_name() if job.device.type == "cuda" else job.device.type
        precision = "fp32" if job.dtype == torch.float32 else "bfloat16"
        journal.record_system(workers.engine_name, workers.layout, device, precision)
        train_to_target(config, data, start, workers, trainer, checkpoints, journal, timer)

        peaks = job.gather(job.peak_memory_gib())
        if job.leads:
            folder.memory.write_text(json.dumps({"peak_gib_by_rank": peaks}) + "\n")


def evaluate(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _rollout_stages(config, model_folder, for_training=False) as (job, workers, _):
        if job.leads:
            print(f"Engine: {workers.engine_name}", file=sys.stderr, flush=True)
        answers = workers.evaluate(data.load("eval"))
        if job.leads:
            append_rows(folder.evaluation(0), evaluation_rows(answers))


@contextmanager
def _rollout_stages(
    config: Config, model_folder: Path, for_training: bool
) -> Iterator[tuple[Job, Workers, PhaseTimer]]:
    system = config.system
    with join_job(system) as job, Verifier(system.verifier_workers) as verifier:
        timer, layout, sampler = PhaseTimer(job.device), engine_layout(system, model_folder), None
        if job.device.type == "cpu":
            layout = EngineLayout(layout.ranks)  # vLLM's CPU kernel ignores which experts a rank holds, and crashes
        if job.generates:
            tokens = Tokens(model_folder, config)
            length = config.max_sequence_length
            setup = EngineSetup(
                model_folder, job.device, job.dtype, tokens.stop_ids, length, system, layout, for_training
            )
            grade = PeerGrading(verifier, layout.ranks).grade if layout.ranks > 1 else verifier.grade
            sampler = Sampler(config, start_engine(setup), tokens, grade, timer)
        yield job, Workers(job, sampler, layout, timer), timer
        job.barrier()
        if sampler:
            sampler.engine.close()
