"""Which rank does what, and which part of the model it holds. The trainer, the sync, `plan` and the log all read it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from reasoning_grpo.distributed.channel import TIMEOUT

T = TypeVar("T")
Meshes = tuple[DeviceMesh, DeviceMesh | None]  # the trainers', for dense weights and for parallel experts


@dataclass(frozen=True)
class EngineLayout:
    ranks: int = 1
    expert_parallel: bool = False
    sleeps: bool = True  # during an update, if it is colocated
    # An engine that stays awake gets only what it can use: this share of a device, with a cache of this size.
    memory_share: float | None = None
    cache_bytes: int | None = None

    def own_experts(self, rank: int, experts: int) -> range:
        """Return the experts of which this rollout rank holds any part, as vLLM divides them."""
        if not self.expert_parallel:
            return range(experts)
        each, spare = divmod(experts, self.ranks)
        first, stop = (place * each + min(place, spare) for place in (rank % self.ranks, rank % self.ranks + 1))
        return range(first, stop)


@dataclass(frozen=True)
class Layout:
    """Trainers are the first ranks. Each run of `shards` trainers holds one data-parallel replica of the model."""

    ranks: int
    rollout_ranks: int = 0
    shards: int = 1
    expert_ranks: int = 1  # the size of expert parallelism; the rest of a replica shards the experts' rows
    keeps_gathered: bool = False  # the whole model, for all of a step's micro-batches
    engine: EngineLayout = EngineLayout()

    @property
    def trainers(self) -> range:
        return range(self.ranks - self.rollout_ranks)

    @property
    def generators(self) -> range:
        return range(self.ranks - (self.rollout_ranks or self.ranks), self.ranks)

    @property
    def replicas(self) -> int:
        return len(self.trainers) // self.shards

    @property
    def engines(self) -> range:
        """The lowest rank of each engine."""
        return self.generators[:: self.engine.ranks]

    def meshes(self, device_type: str) -> Meshes:
        def mesh(**sizes: int) -> DeviceMesh:
            sizes = {"copy": self.replicas} | sizes if self.replicas > 1 else sizes
            return _mesh(dist.group.WORLD, device_type, tuple(sizes), tuple(sizes.values()))

        dense = mesh(shard=self.shards)
        if self.expert_ranks == 1:
            return dense, None
        return dense, mesh(rows=self.shards // self.expert_ranks, expert=self.expert_ranks)

    def local_rows(self, trainer: int, rows: int) -> range:
        """Return the part of a dense parameter's first dimension that a trainer holds."""
        return _part(rows, self.shards, trainer % self.shards)

    def local_expert_rows(self, trainer: int, experts: int, rows: int) -> tuple[range, range]:
        """Return the experts of which a trainer holds rows, and those rows."""
        if self.expert_ranks == 1:
            return self.local_rows(trainer, experts), range(rows)
        row_part, expert_part = divmod(trainer % self.shards, self.expert_ranks)
        return _part(experts, self.expert_ranks, expert_part), _part(rows, self.shards // self.expert_ranks, row_part)

    def engine_peers(self, generator: int) -> range:
        """Return the ranks of the engine that this rank belongs to."""
        first = generator - (generator - self.generators.start) % self.engine.ranks
        return range(first, first + self.engine.ranks)

    def split_among_engines(self, samples: Sequence[T]) -> list[list[T]]:
        """Split round-robin. A hard problem makes all its completions long, so no engine may get many of them."""
        return [list(samples[engine :: len(self.engines)]) for engine in range(len(self.engines))]

    def parallelism(self) -> dict[str, int]:
        """Return the sizes of parallelism, by the log's keys."""
        return {
            **{f"{kind}_parallelism": 1 for kind in ("tensor", "pipeline", "context")},
            "expert_parallelism": self.expert_ranks,
            "data_parallelism": len(self.trainers),
            "weight_shards": self.shards,
            "generation_tensor_parallelism": self.engine.ranks,
            "generation_expert_parallelism": self.engine.ranks if self.engine.expert_parallel else 1,
        }


@cache
def _mesh(world: object, device_type: str, names: tuple[str, ...], sizes: tuple[int, ...]) -> DeviceMesh:
    """Create a mesh once per world, since each of its groups holds threads and connections until that ends."""
    mesh = init_device_mesh(device_type, sizes, mesh_dim_names=names)
    for group in mesh.get_all_groups():
        with suppress(RuntimeError):  # only some backends let it be set, NCCL and gloo among them
            group.set_timeout(TIMEOUT)  # they would get torch's default, which is shorter than a long save
    return mesh


def _part(count: int, parts: int, part: int) -> range:
    """Cut as FSDP does: into equal parts, of which the last may be short or empty."""
    size = -(-count // parts)
    return range(min(part * size, count), min((part + 1) * size, count))
