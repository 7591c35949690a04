"""Count the memory, the FLOPs and the collectives of the operations that pass through it. For rehearse.py."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from reasoning_grpo.distributed.shards import local

# For each collective: its name, the argument whose size counts, and how often a ring sends that.
COLLECTIVES = {
    "_allgather_base_": ("all-gather", 0, 1),
    "_reduce_scatter_base_": ("reduce-scatter", 1, 1),
    "alltoall_base_": ("all-to-all", 1, 1),
    "allreduce_": ("all-reduce", 0, 2),
}


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = self.flops = 0
        self.sent, self.calls = Counter[str](), Counter[str]()
        self.paused = False
        self._sizes: dict[int, int] = {}

    def hold(self, tensors: Iterable[Any]) -> None:
        for tensor in map(local, tensors):
            if isinstance(tensor, FakeTensor):
                self.weigh(tensor.untyped_storage())

    def weigh(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the shards
        if operation is torch.ops.aten._local_scalar_dense.default:
            return 0.0  # no value exists, and the guard accepts this one
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if not self.paused:
            self.hold(tree_leaves(result))
            if count := flop_registry.get(operation.overloadpacket):
                self.flops += count(*args, **kwargs, out_val=result)
            if operation.namespace == "c10d":
                self._count_collective(*COLLECTIVES[operation.overloadpacket.__name__], args)
        return result

    def _count_collective(self, name: str, position: int, passes: int, arguments: Any) -> None:
        group = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
        ranks = dist.ProcessGroup.unbox(group).size()
        size = sum(leaf.nbytes for leaf in tree_leaves(arguments[position]) if isinstance(leaf, Tensor))
        self.sent[f"{name} over {ranks}"] += passes * size * (ranks - 1) // ranks
        self.calls[f"{name} over {ranks}"] += 1
