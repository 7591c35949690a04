"""Hold a trainer and a custom objective to their protocols, and name the place where they do not keep them."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reasoning_grpo.config.schema import KEYS, Config, LossConfig
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.shards import local, shard_shape
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.models.shape import ModelShape
from reasoning_grpo.models.weights import WeightStream, buffer_names, checkpoint_views, holds_experts, stored_tensors
from reasoning_grpo.records import Sample
from reasoning_grpo.training.protocol import (
    KL_KEYS,
    VARIANT_KEYS,
    Gradient,
    MicroBatch,
    ShardedTrainer,
    Trainer,
    custom_objective,
)

METHODS = [name for name in vars(Trainer) if not name.startswith("_")]


def protocol_error(cause: str) -> BadInput:
    fix = "reasoning_grpo/training/protocol.py says what a trainer must do."
    return BadInput(f"system.trainer: {cause}.", fix, key="system.trainer")


def import_trainer(name: str) -> Any:
    """Return the class that system.trainer names."""
    try:
        found = pkgutil.resolve_name("reasoning_grpo.training.fsdp.trainer:FsdpTrainer" if name == "fsdp" else name)
    except Exception as error:  # a module may raise anything as it loads
        cause = f"system.trainer: cannot import {name} ({type(error).__name__}: {first_line(error)})."
        raise BadInput(cause, "Put its module on PYTHONPATH, and try importing it.", key="system.trainer") from error
    if missing := [method for method in METHODS if not callable(getattr(found, method, None))]:
        raise protocol_error(f"{name} lacks {', '.join(missing)}")
    return found


def checked_trainer_class(config: Config, has_experts: bool) -> Any:
    """Return the trainer's class, if it can train with this config."""
    trainer = import_trainer(config.system.trainer)
    # What a base class declares says nothing about a loss that a subclass computes itself.
    bases = (base for base in trainer.__mro__ if {"supported_keys", "forward_backward"} & vars(base).keys())
    owner = next(bases, trainer)
    supported = vars(owner).get("supported_keys", ())
    has_effect = dict.fromkeys(KL_KEYS, bool(config.loss.kl_weight)) | {"optimizer.freeze_routers": has_experts}
    for key in VARIANT_KEYS:
        if config.value(key) != KEYS[key].field.default and has_effect.get(key, True) and key not in supported:
            raise BadInput(
                f"{key} is {config.value(key)!r}, and the trainer {config.system.trainer} might ignore it.",
                f"If it implements that key, list it in {owner.__name__}.supported_keys, and check it with `doctor`.",
                key=key,
            )
    if config.loss.has_custom_objective:
        require_working_objective(config.loss)
    return trainer


def require_working_objective(settings: LossConfig) -> None:
    """Call a custom objective on a synthetic completion."""
    logprobs, advantages = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True), torch.ones(3)
    try:
        losses = custom_objective(settings)(logprobs, logprobs.detach(), logprobs.detach(), advantages)
    except Exception as error:  # its module or its function may raise anything
        fault = f"cannot be imported or called ({type(error).__name__}: {first_line(error)})"
    else:
        if isinstance(losses, Tensor) and losses.shape == logprobs.shape and losses.requires_grad:
            return
        fault = "does not return a tensor with one loss per token and a gradient"
    raise BadInput(
        f"loss.objective: {settings.objective} {fault}.",
        "Put its module on PYTHONPATH, and write it as in examples/soft_gate.py: "
        "`def objective(logprobs, old_logprobs, engine_logprobs, advantages, settings) -> Tensor`.",
        key="loss.objective",
    )


def checked_logprobs(logprobs: Any, samples: Sequence[Sample], method: str, device: torch.device) -> Tensor:
    tokens = sum(len(sample.completion.token_ids) for sample in samples)
    return _checked_tensor(logprobs, (tokens,), f"the result of `{method}`", device).float()


def checked_gradient(gradient: Any, batches: Sequence[MicroBatch], device: torch.device) -> Gradient:
    if not isinstance(gradient, Gradient) or len(gradient.logprobs) != len(batches):
        raise protocol_error("`forward_backward` must return a Gradient with one tensor of log-probs per micro-batch")
    logprobs = [
        checked_logprobs(of_batch, batch.samples, "forward_backward", device)
        for of_batch, batch in zip(gradient.logprobs, batches, strict=True)
    ]
    return Gradient(float(gradient.norm), logprobs, {name: float(value) for name, value in gradient.metrics.items()})


def weight_reader(trainer: Trainer, shape: ModelShape, layout: Layout, job: Job) -> Callable[[str], Tensor]:
    """Return a function that gives this rank's shard of each tensor. Without `sharded_weights`, a shard is whole."""
    whole = stored_tensors(shape.model)
    if not isinstance(trainer, ShardedTrainer):
        return StackedWeights(trainer.weights(), whole, job.device)
    shards, buffers = trainer.sharded_weights(), buffer_names(shape.model)

    def read(name: str) -> Tensor:
        if name not in shards:
            raise protocol_error(f"`sharded_weights` gives no {name}")
        size = whole[name].shape if name in buffers else shard_shape(name, whole[name].shape, layout, job.rank)
        return _checked_tensor(local(shards[name]), size, f"rank {job.rank}'s shard of {name}", job.device)

    return read


class StackedWeights:
    """Read a stream of checkpoint tensors by the names of `stored_tensors`, with experts stacked. Each is read once."""

    def __init__(self, stream: WeightStream, like: dict[str, Tensor], device: torch.device) -> None:
        self._stream, self._like, self._device = iter(stream), like, device
        self._early: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        like = self._like[name]
        matrices = [self._take(matrix, view.shape) for matrix, view in checkpoint_views(name, like)]
        return torch.cat(matrices).view(like.shape) if holds_experts(name) else matrices[0]

    def _take(self, name: str, shape: torch.Size) -> Tensor:
        while name not in self._early:
            if (pair := next(self._stream, None)) is None:
                raise protocol_error(f"`weights` gives no {name}")
            if len(pair) != 2:
                raise protocol_error("`weights` must give pairs of a name and a tensor")
            self._early[pair[0]] = pair[1]
        return _checked_tensor(self._early.pop(name), shape, f"the weight {name}", self._device)


def _checked_tensor(value: Any, shape: tuple[int, ...], what: str, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        raise protocol_error(f"{what} is a {type(value).__name__}, not a torch.Tensor")
    if value.shape != shape:
        raise protocol_error(f"{what} has the shape {list(value.shape)}, where {list(shape)} is needed")
    return value.detach().to(device)
