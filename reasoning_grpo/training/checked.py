"""Takes in a trainer that `system.trainer` names, and says so plainly where it breaks the protocol."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.models.weights import WeightStream, checkpoint_views, holds_experts
from reasoning_grpo.training.protocol import Trainer, TrainerSetup

METHODS = [name for name in vars(Trainer) if not name.startswith("_")]


def breach(cause: str) -> BadInput:
    fix = "reasoning_grpo/training/protocol.py says what a trainer must do."
    return BadInput(f"system.trainer: {cause}.", fix, key="system.trainer")


def import_trainer(name: str) -> Callable[[TrainerSetup], Trainer]:
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # a module may raise anything as it loads
        cause = f"system.trainer: cannot import {name} ({type(error).__name__}: {first_line(error)})."
        raise BadInput(cause, "Put its module on PYTHONPATH, and try importing it.", key="system.trainer") from error
    if missing := [method for method in METHODS if not callable(getattr(found, method, None))]:
        raise breach(f"{name} lacks {', '.join(missing)}")
    return found


def checked_tensor(value: Any, shape: tuple[int, ...], what: str, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        raise breach(f"{what} is a {type(value).__name__}, not a torch.Tensor")
    if value.shape != shape:
        raise breach(f"{what} has the shape {list(value.shape)}, where {list(shape)} is needed")
    return value.detach().to(device)


class StackedWeights:
    """Gives a stream's tensors in the order and the form in which the sync asks for them, each once."""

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
                raise breach(f"`weights` gives no {name}")
            if len(pair) != 2:
                raise breach("`weights` must give pairs of a name and a tensor")
            self._early[pair[0]] = pair[1]
        return checked_tensor(self._early.pop(name), shape, f"the weight {name}", self._device)
