"""A trainer's part of the weights, under their checkpoint names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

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


def gather_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors of one dtype, whole, in one collective. FSDP has divided their rows along the mesh's last axis."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    if not sharded or (ranks := sharded[0].device_mesh.size(-1)) == 1:
        return [local(tensor) for tensor in tensors]
    sizes = [-(-len(tensor) // ranks) * tensor.shape[1:].numel() for tensor in sharded]  # of the largest shard
    shards = [local(tensor).flatten() for tensor in sharded]
    own = torch.cat([pad(shard, (0, size - len(shard))) for shard, size in zip(shards, sizes, strict=True)])
    gathered = own.new_empty(ranks * len(own))
    dist.all_gather_into_tensor(gathered, own, sharded[0].device_mesh.get_group("shard"))
    parts = iter(gathered.view(ranks, -1).split(sizes, dim=1))
    return [
        next(parts).flatten()[: tensor.numel()].view(tensor.shape) if isinstance(tensor, DTensor) else tensor
        for tensor in tensors
    ]


def local_rows(name: str, tensor: Tensor, layout: Layout, trainer: int) -> Iterator[Rows]:
    """The rows that a trainer holds of each matrix in one of the model's tensors."""
    if not holds_experts(name):
        first = layout.local_rows(trainer, len(tensor)).start if isinstance(tensor, DTensor) else 0
        yield Rows(name, local(tensor), first)
        return
    experts, rows = layout.local_expert_rows(trainer, *tensor.shape[:2])
    for expert, shard in zip(experts, local(tensor), strict=True):
        matrices = expert_matrices(name, expert)
        height = tensor.shape[1] // len(matrices)
        for number, matrix in enumerate(matrices):
            top = number * height
            if held := overlap(rows, range(top, top + height)):
                yield Rows(matrix, shard[held.start - rows.start : held.stop - rows.start], held.start - top)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
