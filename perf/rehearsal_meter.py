"""Count the memory, FLOPs, bytes moved, launches and collectives of the operations that pass through it."""

import weakref
from collections import Counter, defaultdict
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

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
GATHERS = {"index", "index_select", "gather", "embedding"}  # they read only what they return
SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "scatter_add_"}  # they write only what they are given
FILLS = {"new_zeros", "zeros_like", "ones_like", "new_ones", "full_like", "zero_", "fill_"}


def bytes_moved(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Count each argument as read once, and each result as written once. No cache is assumed."""

    def size(values: Any) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))

    if name in GATHERS:
        return 2 * size(result)
    if name in SCATTERS:
        return 2 * size(args[1:])
    if name in FILLS:
        return size(result)
    if name == "copy_":
        return size(args)
    is_in_place_list = name.startswith(("_foreach", "_fused")) and name.endswith("_")
    inputs = [args, {key: value for key, value in kwargs.items() if key != "out"}]
    return size(inputs) + size(args[0] if is_in_place_list else result)


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.part = "body"  # of the model, to which the work is charged
        self.work: dict[str, Counter[str]] = defaultdict(Counter)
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
            name = operation.overloadpacket.__name__
            if operation.namespace == "c10d":
                self._count_collective(*COLLECTIVES[name], args)
            elif operation.namespace != "prim" and not (operation.is_view or name in ALLOCATIONS):
                self.launch(_flops(operation, args, kwargs, result), bytes_moved(name, args, kwargs, result))
        return result

    def launch(self, flops: int, moved: int) -> None:
        self.work[self.part].update(flops=flops, bytes=moved, launches=1)

    def _count_collective(self, name: str, position: int, passes: int, arguments: Any) -> None:
        group = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
        ranks = dist.ProcessGroup.unbox(group).size()
        size = sum(leaf.nbytes for leaf in tree_leaves(arguments[position]) if isinstance(leaf, Tensor))
        self.sent[f"{name} over {ranks}"] += passes * size * (ranks - 1) // ranks
        self.calls[f"{name} over {ranks}"] += 1


def _flops(operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if operation.overloadpacket is torch.ops.aten._grouped_mm:  # torch has no formula for it
        return 2 * args[0].numel() * args[1].shape[-1]
    count = flop_registry.get(operation.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0
