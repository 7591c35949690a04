"""Collectives among ranks that share no default process group."""

import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

# Ranks wait for the slowest one's generation or evaluation. torchrun notices a dead rank at once.
TIMEOUT = timedelta(hours=2)
T = TypeVar("T")


class Channel:
    """On gloo, so that Python objects never pass through device memory."""

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self._store = rank, ranks, store
        self.backend: Any = dist.ProcessGroupGloo(store, rank, ranks, TIMEOUT)
        self._nccl: Any = None

    def for_tensors(self, device: torch.device) -> tuple[torch.device, Any]:
        """A backend over the same ranks, and where its tensors must lie. Without CUDA they pass through the host."""
        if device.type != "cuda":
            return torch.device("cpu"), self.backend
        if self._nccl is None:
            nccl: Any = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.ranks, TIMEOUT)
        return device, self._nccl

    def gather(self, value: T) -> list[T]:
        """Every rank's value. None is not sent, so it costs nothing."""
        if self.ranks == 1:
            return [value]
        own = torch.empty(0) if value is None else torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = torch.zeros(self.ranks, dtype=torch.int64)
        sizes[self.rank] = len(own)
        self.backend.allreduce(sizes).wait()
        parts = [torch.empty(size, dtype=torch.uint8) for size in sizes.tolist()]
        parts[self.rank] = own
        for arrival in [self.backend.broadcast(part, rank) for rank, part in enumerate(parts) if len(part)]:
            arrival.wait()
        return list(map(_unpickled, parts))

    def total(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def most(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        self.backend.allreduce(tensor, operation).wait()
        return tensor.tolist()

    def barrier(self) -> None:
        self.total([0])


def _unpickled(part: Tensor) -> Any:
    return pickle.loads(part.numpy().data) if len(part) else None
