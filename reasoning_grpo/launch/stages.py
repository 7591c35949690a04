"""Builds a rank's stages, off the clock."""

from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.devices import device_name, matmul_rate
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.loop import train_to_target
from reasoning_grpo.models.completeness import require_whole_model
from reasoning_grpo.rollout.engine import EngineSetup, start_engine
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.sampler import Sampler
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.journal import Journal, Platform
from reasoning_grpo.training.saving import Checkpoints
from reasoning_grpo.training.trainer import NoTrainer, Trainer


def start_workers(
    config: Config, model_folder: Path, job: Job, environment: Environment, for_training: bool
) -> Workers:
    timer, layout, sampler = PhaseTimer(job.device), choose_layout(config.system, model_folder), None
    if job.leads:
        require_whole_model(model_folder)
    job.barrier()  # so that this refusal comes before any engine's crash
    if job.generates:
        length, system = config.max_sequence_length, config.system
        setup = EngineSetup(
            model_folder, job.device, job.dtype, environment.stop_ids, length, system, layout.engine, for_training
        )
        sampler = Sampler(config, start_engine(setup), environment, timer)
        if for_training:
            sampler.warm_up()  # the first weight sync then clears its cache
    workers = Workers(config, job, layout, environment, sampler, timer)
    if for_training:
        workers.plan_sync(model_folder, config.system.sync_bucket_mib)
    return workers


def train(
    config: Config,
    folder: RunFolder,
    model_folder: Path,
    data: PreparedData,
    job: Job,
    workers: Workers,
    journal: Journal,
) -> None:
    workers.sleep()
    trainer = Trainer(config, model_folder, job) if job.trains else NoTrainer()
    checkpoints = Checkpoints(config, folder, job, trainer)
    start = checkpoints.restore()
    workers.rounds.drafts = start.drafts
    journal.record_start(start.step)
    trainer.warm_up()
    (rates,) = job.everyone.total([matmul_rate(job.device, job.dtype) if job.trains else 0])
    workers.publish(trainer.weights(), version=start.step)  # the engine may have started blank

    parallelism = workers.layout.parallelism()
    tflops = rates / config.system.training_ranks / 1e12
    journal.record_platform(
        Platform(
            workers.engine_name, device_name(job.device), job.precision, workers.engine_precisions, parallelism, tflops
        )
    )
    train_to_target(config, data if job.leads else None, start, workers, trainer, checkpoints, journal)
