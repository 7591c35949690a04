"""Messages among ranks that share no default process group."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

# Ranks wait for the slowest one's generation or evaluation. torchrun notices a dead rank at once.
TIMEOUT = timedelta(hours=2)
SIZE, CONTENT = 0, 1  # tags
T = TypeVar("T")


class Channel:
    """Collectives on gloo, so that Python objects never pass through device memory."""

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self._store = rank, ranks, store
        self.backend: Any = dist.ProcessGroupGloo(store, rank, ranks, TIMEOUT)
        self.received_bytes = 0
        self._nccl: Any = None

    def for_tensors(self, device: torch.device) -> tuple[torch.device, Any]:
        """Return the device for tensors, and a backend over the same ranks. Without CUDA they pass through the host."""
        if device.type != "cuda":
            return torch.device("cpu"), self.backend
        if self._nccl is None:
            nccl: Any = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.ranks, TIMEOUT)
        return device, self._nccl

    def connect(self, device: torch.device) -> None:
        """NCCL reads its settings, and opens its connections, in the first collective."""
        place, backend = self.for_tensors(device)
        backend.allreduce(torch.zeros(1, device=place)).wait()

    def exchange(self, outgoing: Mapping[int, Any], senders: Iterable[int]) -> list[Any]:
        """Send each value to its rank, and get one from each sender. No other rank takes part."""
        contents: dict[int, torch.Tensor] = {}  # a value that goes to many ranks is pickled once
        sending = []
        for rank, value in outgoing.items():
            if rank != self.rank:
                if id(value) not in contents:
                    contents[id(value)] = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
                sending += self._send(contents[id(value)], rank)
        incoming = [outgoing[rank] if rank == self.rank else self._receive(rank) for rank in senders]
        for work in sending:
            work.wait()
        return incoming

    def scatter(self, parts: Mapping[int, T], among: range) -> T | None:
        """Send each rank of `among` its part, which rank 0 has."""
        mine = self.exchange(parts if self.rank == 0 else {}, [0] if self.rank in among else [])
        return mine[0] if mine else None

    def broadcast(self, value: T, among: range) -> T:
        """Return the value of the lowest rank of `among` on all of them. No other rank takes part."""
        return self.exchange(dict.fromkeys(among, value) if self.rank == among[0] else {}, among[:1])[0]

    def gather(self, value: T, among: range) -> list[T]:
        """Return the values of `among` on rank 0, and an empty list elsewhere."""
        return self.exchange({0: value} if self.rank in among else {}, among if self.rank == 0 else [])

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value on every rank. That grows with the job, so no step uses it."""
        everyone = range(self.ranks)
        return self.scatter(dict.fromkeys(everyone, self.gather(value, everyone)), everyone) or []

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def barrier(self) -> None:
        self.all_reduce_sum([0])

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        self.backend.allreduce(tensor, operation).wait()
        self.received_bytes += tensor.nbytes
        return tensor.tolist()

    def _send(self, content: torch.Tensor, rank: int) -> list[Any]:
        return [
            self.backend.send([torch.tensor([len(content)])], rank, SIZE),
            self.backend.send([content], rank, CONTENT),
        ]

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        self.backend.recv([size], rank, SIZE).wait()
        content = torch.empty(int(size), dtype=torch.uint8)
        self.backend.recv([content], rank, CONTENT).wait()
        self.received_bytes += len(content)
        return pickle.loads(content.numpy().data)
