"""Expert parallelism: a token travels to the ranks that hold its experts, and their results travel back."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import grouped_mm, pad

from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.distributed.shards import local


class ParallelExperts(nn.Module):
    """Stands in for a layer's experts.

    They are stored as (rows, experts, columns). This class divides the experts, and FSDP the rows: it can cut only a
    first dimension unevenly, as 384 trainers need.
    """

    def __init__(self, experts: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self._group, self._ranks, self._count = mesh.get_group(), mesh.size(), len(experts.down_proj)
        self._activation = experts.act_fn
        self.gate_up_proj, self.down_proj = (
            _local_part(stacked, mesh) for stacked in (experts.gate_up_proj, experts.down_proj)
        )

    @torch.compiler.disable  # its shapes differ in every pack
    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is (tokens, width). `chosen` and `weights` are (tokens, top k): a token's experts and gates."""
        by_expert = chosen.flatten().argsort(stable=True)
        # An all-to-all needs its sizes on the host. A recomputation, inside the backward pass, has the last ones.
        if torch._C._current_graph_task_id() == -1:
            self._last_counts = self.counts(chosen)
        sent, received = self._last_counts
        out_sizes, in_sizes = ([sum(of_rank) for of_rank in counts] for counts in (sent, received))
        rows = _Exchange.apply(hidden[by_expert // chosen.shape[1]], out_sizes, in_sizes, self._group)
        rows = _Exchange.apply(self._compute(rows, received), in_sizes, out_sizes, self._group)
        rows = rows[by_expert.argsort()].view(*chosen.shape, -1)
        return (rows * weights[..., None]).sum(1).to(hidden.dtype)

    def counts(self, chosen: Tensor) -> list[list[list[int]]]:
        """Count the tokens sent to each (rank, expert), and those received from each rank for each local expert."""
        sent = tokens_by_expert(chosen, self._count).view(self._ranks, -1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        return torch.stack([sent, received]).tolist()

    def _compute(self, rows: Tensor, received: list[list[int]]) -> Tensor:
        """Apply its expert to each row, (tokens, width). Rows come and go in order of their rank, then their expert."""
        ranks, experts = len(received), len(received[0])
        if not len(rows):  # every rank needs a gradient to reduce, and a GPU's kernel needs a row
            return self._compute(pad(rows, (0, 0, 0, 1)), [[1, *[0] * (experts - 1)]])[:0]
        counts = to_device(torch.tensor(received), rows.device)
        expert_of_part = torch.arange(experts, device=rows.device).repeat(ranks)
        by_expert = expert_of_part.repeat_interleave(counts.flatten(), output_size=len(rows)).argsort(stable=True)
        ends = counts.sum(0).cumsum(0, dtype=torch.int32)
        gate_up, down = (local(stacked).permute(1, 2, 0) for stacked in (self.gate_up_proj, self.down_proj))
        gate, up = grouped_mm(rows.index_select(0, by_expert), gate_up, offs=ends).chunk(2, -1)
        return grouped_mm(self._activation(gate) * up, down, offs=ends).index_select(0, by_expert.argsort())


class ExpertLoad:
    """Counts the tokens that a model sends to each expert of each layer."""

    def __init__(self, layers: list[nn.Module], experts: int, device: torch.device) -> None:
        self._counts = torch.zeros(len(layers), experts, dtype=torch.int64, device=device)
        for counts, layer in zip(self._counts, layers, strict=True):
            layer.register_forward_pre_hook(partial(_count, counts))

    def imbalance(self) -> float:
        """Return the busiest expert's tokens ÷ the mean of its layer, over all trainers since `forget`."""
        dist.all_reduce(self._counts)
        return (self._counts.amax(1) / self._counts.float().mean(1)).max().item()

    def forget(self) -> None:
        self._counts.zero_()


def tokens_by_expert(chosen: Tensor, experts: int) -> Tensor:
    """Count without `bincount`, which would wait for the device."""
    return chosen.new_zeros(experts).scatter_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())


@torch.compiler.disable
def _count(counts: Tensor, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    counts += tokens_by_expert(arguments[1], len(counts))


def _local_part(stacked: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    experts, rows, columns = stacked.shape
    return nn.Parameter(DTensor.from_local(stacked.new_empty(rows, experts // mesh.size(), columns), mesh, [Shard(1)]))


class _Exchange(torch.autograd.Function):
    """An all-to-all, whose gradient takes the way back."""

    @staticmethod
    def forward(context: Any, rows: Tensor, out_sizes: list[int], in_sizes: list[int], group: Any) -> Tensor:
        context.way_back = in_sizes, out_sizes, group
        arrived = rows.new_empty(sum(in_sizes), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), in_sizes, out_sizes, group)
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *context.way_back), None, None, None
