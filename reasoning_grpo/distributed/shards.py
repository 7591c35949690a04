"""A trainer's part of the weights, under their checkpoint names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DTensor

from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.models.weights import Rows, expert_matrices, holds_experts


@dataclass(frozen=True)
class ShardedWeights:
    version: int  # the last step that was trained
    # Gives each tensor as `stored_tensors` names and shapes it. Every trainer asks for each once, in the model's order.
    tensor: Callable[[str], Tensor]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(name: str, tensor: Tensor, layout: Layout, trainer: int) -> Iterator[Rows]:
    """The rows that a trainer holds of each matrix in one of the model's tensors."""
    if not holds_experts(name):
        first = layout.own_rows(trainer, len(tensor)).start if isinstance(tensor, DTensor) else 0
        yield Rows(name, local(tensor), first)
        return
    experts, rows = layout.own_expert_rows(trainer, *tensor.shape[:2])
    for expert, shard in zip(experts, local(tensor), strict=True):
        matrices = expert_matrices(name, expert)
        height = tensor.shape[1] // len(matrices)
        for number, matrix in enumerate(matrices):
            top = number * height
            if held := overlap(rows, range(top, top + height)):
                yield Rows(matrix, shard[held.start - rows.start : held.stop - rows.start], held.start - top)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
