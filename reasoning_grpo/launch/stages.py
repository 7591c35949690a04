"""Build a rank's engine, rollout manager, trainer and learner, off the clock."""

import importlib.util
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from reasoning_grpo.config import Config
from reasoning_grpo.config.secrets import with_secrets
from reasoning_grpo.distributed.devices import device_name, matmul_rate
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.distributed.weight_sync import WeightSync
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.memory import layout_with_sleep
from reasoning_grpo.models.folders import has_weights
from reasoning_grpo.models.shape import ModelShape, model_shape
from reasoning_grpo.models.weight_files import ReadRows, read_rows, require_whole_model
from reasoning_grpo.models.weights import is_router, stored_config, stored_tensors
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.logger import Platform
from reasoning_grpo.rollout.engine import Engine, EngineExtras, EngineSetup
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.rollout.worker import RolloutWorker
from reasoning_grpo.training.checked import checked_trainer_class, import_trainer
from reasoning_grpo.training.dither import read_dithered
from reasoning_grpo.training.guard import Guard
from reasoning_grpo.training.learner import Learner
from reasoning_grpo.training.protocol import ParallelTrainer, Trainer, TrainerSetup


@dataclass(frozen=True)
class RankContext:
    config: Config
    folder: RunFolder
    model_folder: Path
    job: Job
    layout: Layout


def rank_context(config: Config, folder: RunFolder, model_folder: Path, job: Job) -> RankContext:
    """Choose the layout on rank 0 alone, since unlike hosts could disagree and hang."""
    layout = None
    if job.is_main:
        if has_weights(model_folder):
            require_whole_model(model_folder)  # before any engine can crash on it
        layout = layout_with_sleep(config, model_folder, _offers_shards(config.system.trainer))
    layout = job.everyone.broadcast(layout, range(job.everyone.ranks))
    assert layout
    return RankContext(config, folder, model_folder, job, layout)


def _offers_shards(trainer: str) -> bool:
    try:
        return hasattr(import_trainer(trainer), "sharded_weights")
    except BadInput:  # it is reported when the trainer starts
        return False


def start_stages(
    rank: RankContext, environment: Environment, read: ReadRows = read_rows
) -> tuple[RolloutManager, Learner | None]:
    config, job = rank.config, rank.job
    has_experts = bool(model_shape(rank.model_folder).experts)
    if job.trains:
        checked_trainer_class(config, has_experts)  # so that a fault in it does not wait for the engine's start
    rollouts = start_rollouts(rank, environment, for_training=True)
    rollouts.sleep()
    if job.everyone.rank in config.system.profile_ranks:
        rollouts.timer.traces = {step: _trace_path(rank, step) for step in config.system.profile_steps}
    _, lowered = _describe_engine(rollouts)
    guard = Guard.of(config.rollout, job.precision, has_experts, lowered)
    return rollouts, start_learner(rank, guard, read) if job.trains else None


def _trace_path(rank: RankContext, step: int) -> Path:
    path, number = rank.folder.trace(step), rank.job.everyone.rank
    return path.with_stem(f"{path.stem}_rank_{number}") if number else path


def warm_up(rank: RankContext, rollouts: RolloutManager, learner: Learner | None, version: int = 0) -> Platform:
    """Warm up the trainer and make the first weight sync. Return what the job turned out to run on."""
    job, parallelism, rate = rank.job, rank.layout.parallelism(), 0.0
    if learner:
        learner.warm_up()
        rate = matmul_rate(job.device, job.dtype)
        if isinstance(learner.trainer, ParallelTrainer):
            parallelism = {key: learner.trainer.parallelism.get(key, ranks) for key, ranks in parallelism.items()}
    (rates,) = job.everyone.all_reduce_sum([rate])
    rollouts.sync_weights(learner.weights() if learner else None, version)  # the engine may have started blank
    tflops = rates / rank.config.system.training_ranks / 1e12
    engine, precisions = _describe_engine(rollouts)
    follows_rule = all(job.everyone.all_gather(not rollouts.worker or rollouts.worker.follows_sampling_rule()))
    return Platform(
        engine,
        device_name(job.device),
        job.precision,
        precisions,
        parallelism,
        tflops,
        follows_rule,
        torch.get_num_threads(),
    )


def _describe_engine(rollouts: RolloutManager) -> tuple[str, dict[str, str]]:
    """Return the engine's name and lowered precisions on every rank. The last rank always generates."""
    worker = rollouts.worker
    return rollouts.job.everyone.all_gather((worker.engine.name, worker.extras.precisions) if worker else ("", {}))[-1]


def start_rollouts(rank: RankContext, environment: Environment, for_training: bool) -> RolloutManager:
    config, job, worker = rank.config, rank.job, None
    if job.generates:
        setup = EngineSetup(
            rank.model_folder,
            job.device,
            job.dtype,
            environment.stop_ids,
            config.max_sequence_length,
            with_secrets(config.system, "engine_options"),
            rank.layout.engine,
            for_training,
        )
        vocabulary = stored_config(rank.model_folder).get_text_config().vocab_size
        worker = RolloutWorker(config, start_engine(setup), environment, job.dtype, vocabulary)
        if for_training:
            worker.warm_up()  # the first weight sync then clears its cache
    weight_sync = _start_weight_sync(rank, worker.extras if worker else EngineExtras()) if for_training else None
    return RolloutManager(config, job, rank.layout, environment, worker, weight_sync)


def _start_weight_sync(rank: RankContext, extras: EngineExtras) -> WeightSync:
    job, layout = rank.job, rank.layout
    if not job.everyone.all_gather(extras.takes_own_experts)[-1]:
        layout = replace(layout, engine=EngineLayout())
    sync = WeightSync(job, plan_transfers(rank.model_folder, layout, job.dtype, rank.config.system.sync_bucket_mib))
    if layout.rollout_ranks:
        with extras.shared_connections():
            sync.connect()
    return sync


def start_learner(rank: RankContext, guard: Guard | None, read: ReadRows = read_rows) -> Learner:
    shape = model_shape(rank.model_folder)
    return Learner(rank.config, rank.job, rank.layout, shape, start_trainer(rank, shape, read), guard)


def start_trainer(rank: RankContext, shape: ModelShape, read: ReadRows = read_rows) -> Trainer:
    return checked_trainer_class(rank.config, bool(shape.experts))(trainer_setup(rank, read))


def trainer_setup(rank: RankContext, read: ReadRows = read_rows) -> TrainerSetup:
    config, folder, job = rank.config, rank.model_folder, rank.job
    read_starting_weights = partial(read, folder)
    if config.optimizer.dither and job.precision == "bfloat16":
        model = model_shape(folder).model
        untrained = {name for name, _ in model.named_buffers()}
        if config.optimizer.freeze_routers:
            untrained |= set(filter(is_router, stored_tensors(model)))
        read_starting_weights = partial(read_dithered, read_starting_weights, config.seed or 0, untrained)
    # Not `changed`, whose messages could show a secret.
    config = config.model_copy(update={"system": with_secrets(config.system, "trainer_options")})
    return TrainerSetup(config, folder, job.device, job.dtype, read_starting_weights, rank.layout)


def start_engine(setup: EngineSetup) -> Engine:
    choice = setup.system.engine
    _separate_compile_cache(setup.device)
    if setup.system.engine_batch_invariant and setup.device.type != "cpu":
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    if setup.system.has_custom_engine:
        return _custom_engine(choice)(setup)
    if choice != "transformers" and importlib.util.find_spec("vllm"):
        from reasoning_grpo.rollout.vllm import engine as vllm

        if vllm.supports(setup.device):
            return vllm.VllmEngine(setup)
    if choice == "vllm" or setup.layout.ranks > 1:
        raise BadInput(
            f"The system keys ask for vLLM, but no vLLM that is installed runs on this {setup.device.type} device. "
            "Install a build for it, or set system.engine=transformers and system.engine_tensor_parallel=1."
        )
    from reasoning_grpo.rollout.transformers.engine import TransformersEngine

    return TransformersEngine(setup)


def _separate_compile_cache(device: torch.device) -> None:
    """vLLM keys its compiled code by RANK, which does not identify a device: each role counts from 0."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root, name = Path(os.environ.get("VLLM_CACHE_ROOT") or cache / "vllm"), f"{device.type}-{device.index or 0}"
    os.environ["VLLM_CACHE_ROOT"] = str(root if root.name == name else root / name)


def _custom_engine(name: str) -> Callable[[EngineSetup], Engine]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise BadInput(f"system.engine: cannot import {name} ({error}). Put its module on PYTHONPATH.") from error
