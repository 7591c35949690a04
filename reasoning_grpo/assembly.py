"""Builds a rank's stages and sets them to work."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.job import Job, join_job
from reasoning_grpo.journal import Journal, WritingJournal
from reasoning_grpo.loop import train_to_target
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.phases import PhaseTimer
from reasoning_grpo.rollout.engine import EngineSetup, start_engine
from reasoning_grpo.rollout.sampler import Sampler
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.run_folder import RunFolder, append_rows, evaluation_rows
from reasoning_grpo.training.trainer import Trainer
from reasoning_grpo.verifier.grading import Verifier


def run(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _rollout_stages(config, model_folder) as (job, workers, timer):
        workers.sleep()
        trainer = Trainer(config, model_folder, job)
        workers.publish(trainer.policy.weights(), version=0)  # so that the first step's guard tests the sync

        journal = WritingJournal(config, folder) if job.rank == 0 else Journal()
        device = torch.cuda.get_device_name() if job.device.type == "cuda" else job.device.type
        precision = "fp32" if job.dtype == torch.float32 else "bfloat16"
        journal.record_system(workers.engine_name, device, precision, trainer.micro_batch_tokens)
        train_to_target(config, data, workers, trainer, journal, timer)


def evaluate(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _rollout_stages(config, model_folder) as (job, workers, _):
        if job.rank == 0:
            print(f"Engine: {workers.engine_name}", file=sys.stderr, flush=True)
        answers = workers.evaluate(data.load("eval"))
        if job.rank == 0:
            append_rows(folder.evaluation(0), evaluation_rows(answers))


@contextmanager
def _rollout_stages(config: Config, model_folder: Path) -> Iterator[tuple[Job, Workers, PhaseTimer]]:
    with join_job(config.system) as job, Verifier(config.system.verifier_workers) as verifier:
        tokens, timer = Tokens(model_folder, config), PhaseTimer(job.device)
        setup = EngineSetup(
            model_folder, job.device, job.dtype, tokens.stop_ids, config.max_sequence_length, config.system
        )
        sampler = Sampler(config, start_engine(setup), tokens, verifier, timer)
        yield job, Workers(job, sampler, timer), timer
        job.barrier()
        sampler.engine.close()
