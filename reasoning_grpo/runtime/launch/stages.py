"""Builds a rank's stages, off the clock."""

from functools import partial

from reasoning_grpo.distributed.devices import device_name, matmul_rate
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weight_files import ReadRows, read_rows
from reasoning_grpo.rollout.engine import EngineSetup, start_engine
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.sampler import Sampler
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.output.logger import Platform
from reasoning_grpo.training.checked import import_trainer
from reasoning_grpo.training.dither import read_dithered
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from reasoning_grpo.training.guard import Guard
from reasoning_grpo.training.learner import Learner, NoLearner
from reasoning_grpo.training.protocol import TrainerSetup


def start_workers(rank: RankContext, environment: Environment, for_training: bool) -> Workers:
    config, job, layout = rank.config, rank.job, rank.layout
    timer, sampler = PhaseTimer(job.device), None
    if job.generates:
        setup = EngineSetup(
            rank.model_folder,
            job.device,
            job.dtype,
            environment.stop_ids,
            config.max_sequence_length,
            config.system,
            layout.engine,
            for_training,
        )
        sampler = Sampler(config, start_engine(setup), environment, timer)
        if for_training:
            sampler.warm_up()  # the first weight sync then clears its cache
    workers = Workers(config, job, layout, environment, sampler, timer)
    if for_training:
        workers.plan_sync(rank.model_folder, config.system.sync_bucket_mib)
    return workers


def trainer_setup(rank: RankContext, read: ReadRows = read_rows) -> TrainerSetup:
    config, folder, job = rank.config, rank.model_folder, rank.job
    read_starting_weights = partial(read, folder)
    if config.optimizer.dither and job.precision == "bfloat16":
        buffers = dict(model_shape(folder).model.named_buffers())
        read_starting_weights = partial(read_dithered, read_starting_weights, config.seed or 0, buffers)
    return TrainerSetup(config, folder, job.device, job.dtype, read_starting_weights)


def start_learner(rank: RankContext, guard: Guard | None, read: ReadRows = read_rows) -> Learner:
    system, setup = rank.config.system, trainer_setup(rank, read)
    trainer = import_trainer(system.trainer)(setup) if system.has_custom_trainer else FsdpTrainer(setup, rank.layout)
    return Learner(rank.config, rank.job, model_shape(rank.model_folder), trainer, guard)


def start_stages(
    rank: RankContext, environment: Environment, read: ReadRows = read_rows
) -> tuple[Workers, Learner | NoLearner]:
    config, job = rank.config, rank.job
    if job.trains and config.system.has_custom_trainer:
        import_trainer(config.system.trainer)  # so that its fault does not wait for the engine's start
    workers = start_workers(rank, environment, for_training=True)
    workers.sleep()
    if not job.trains:
        return workers, NoLearner()
    return workers, start_learner(rank, Guard.of(config.rollout, job.precision), read)


def warm_up(rank: RankContext, workers: Workers, learner: Learner | NoLearner, version: int = 0) -> Platform:
    """The last things before the first step."""
    job, parallelism, rate = rank.job, rank.layout.parallelism(), 0.0
    if isinstance(learner, Learner):
        learner.warm_up()
        rate = matmul_rate(job.device, job.dtype)
        stated = getattr(learner.trainer, "parallelism", {})
        parallelism = {key: stated.get(key, ranks) for key, ranks in parallelism.items()}
    (rates,) = job.everyone.all_reduce_sum([rate])
    workers.publish(learner.weights(), version)  # the engine may have started blank
    tflops = rates / rank.config.system.training_ranks / 1e12
    device = device_name(job.device)
    return Platform(workers.engine_name, device, job.precision, workers.engine_precisions, parallelism, tflops)
