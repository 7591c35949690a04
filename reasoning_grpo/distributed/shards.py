"""A trainer's shards of the weights, and how they are put together again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.models.weights import Rows, WeightStream, checkpoint_views, expert_matrices, holds_experts


@dataclass(frozen=True)
class ShardedWeights:
    version: int  # the last step that was trained
    # Gives this rank's shard of a tensor, by its name in `stored_tensors`. Ask for each once, in the model's order.
    shard: Callable[[str], Tensor]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor if it is a DTensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered_weights(name: str, tensor: Tensor, layout: Layout, bucket_bytes: float) -> WeightStream:
    """Yield a stored tensor whole, under its checkpoint names. Stacked experts are gathered a bucket at a time."""
    if not (holds_experts(name) and isinstance(tensor, DTensor)):
        yield from checkpoint_views(name, whole(tensor))
        return
    trainer, count, shard = dist.get_rank(), len(tensor), tensor.to_local()
    experts, rows = layout.local_expert_rows(trainer, count, tensor.shape[1])
    per_bucket = max(1, int(bucket_bytes * count // tensor.nbytes))
    for first in range(0, count, per_bucket):
        bucket = shard.new_zeros(min(per_bucket, count - first), *tensor.shape[1:])
        if trainer < layout.shards:  # each value comes from the first replica alone, so the sum is exact
            for expert in overlap(experts, range(first, first + per_bucket)):
                bucket[expert - first, rows.start : rows.stop] = shard[expert - experts.start]
        dist.all_reduce(bucket)
        yield from checkpoint_views(name, bucket, first)


def shard_shape(name: str, shape: torch.Size, layout: Layout, trainer: int) -> tuple[int, ...]:
    if holds_experts(name):
        experts, rows = layout.local_expert_rows(trainer, *shape[:2])
        return len(experts), len(rows), *shape[2:]
    return len(layout.local_rows(trainer, shape[0])), *shape[1:]


def all_gather_rows(shards: Sequence[Tensor], shapes: Sequence[torch.Size], group: dist.ProcessGroup) -> list[Tensor]:
    """Put dense tensors of one dtype together, in one collective. `shapes` are those of the whole tensors."""
    ranks = group.size()
    sizes = [-(-shape[0] // ranks) * shape[1:].numel() for shape in shapes]  # of the largest shard
    mine = torch.cat(
        [pad(shard.flatten(), (0, size - shard.numel())) for shard, size in zip(shards, sizes, strict=True)]
    )
    gathered = mine.new_empty(ranks * len(mine))
    dist.all_gather_into_tensor(gathered, mine, group)
    parts = gathered.view(ranks, -1).split(sizes, dim=1)
    return [part.flatten()[: shape.numel()].view(shape) for part, shape in zip(parts, shapes, strict=True)]


def local_rows(name: str, shard: Tensor, shape: torch.Size, layout: Layout, trainer: int) -> Iterator[Rows]:
    """Yield the rows of each checkpoint matrix that lie in a trainer's shard. `shape` is that of the whole tensor."""
    if not holds_experts(name):
        yield Rows(name, shard, 0 if shard.shape == shape else layout.local_rows(trainer, shape[0]).start)
        return
    experts, rows = layout.local_expert_rows(trainer, *shape[:2])
    for expert, of_expert in zip(experts, shard, strict=True):
        matrices = expert_matrices(name, expert)
        height = shape[1] // len(matrices)
        for number, matrix in enumerate(matrices):
            top = number * height
            if held := overlap(rows, range(top, top + height)):
                yield Rows(matrix, of_expert[held.start - rows.start : held.stop - rows.start], held.start - top)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
