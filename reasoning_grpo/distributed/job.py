"""This process's place among the ranks that torchrun started.

By default every rank trains and generates. With system.rollout_ranks, the last ranks only generate
and the rest only train. Each role then has a default process group of its own, so FSDP and vLLM
each see a job in which all ranks do the same.
"""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.channel import TIMEOUT, Channel
from reasoning_grpo.distributed.devices import device_type
from reasoning_grpo.distributed.network import use_routed_interface
from reasoning_grpo.distributed.weight_link import WeightLink

STORE_VARIABLE = "REASONING_GRPO_STORE"
T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    rank: int  # among the ranks of the same role
    ranks: int
    device: torch.device
    dtype: torch.dtype
    trains: bool
    generates: bool
    everyone: Channel
    weight_link: WeightLink | None  # held by separate rollout workers and the trainer that feeds them

    @property
    def leads(self) -> bool:
        """The first trainer writes the run's records."""
        return self.everyone.rank == 0

    def gather(self, value: T) -> list[T]:
        return self.everyone.gather(value)

    def barrier(self) -> None:
        self.everyone.barrier()

    @property
    def precision(self) -> str:
        return "fp32" if self.dtype == torch.float32 else "bfloat16"

    def peak_memory_gib(self) -> float:
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        return torch.accelerator.max_memory_allocated() / 2**30


@contextmanager
def join_job(system: SystemConfig) -> Iterator[Job]:
    place, everyone = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device(device_type(system))
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dtype = torch.float32 if system.full_precision(device.type == "cpu") else torch.bfloat16

    # On one host the ranks meet in a file, so that no port is opened to the network.
    meeting = f"file://{os.environ[STORE_VARIABLE]}" if STORE_VARIABLE in os.environ else "env://"
    store, _, _ = next(dist.rendezvous(meeting, place, everyone, timeout=TIMEOUT))
    store.set_timeout(TIMEOUT)
    if system.nodes > 1:
        use_routed_interface(store, place, everyone)
    channel = Channel(dist.PrefixStore("everyone", store), place, everyone)

    workers = system.rollout_ranks
    trains = place < everyone - workers
    rank, ranks = (place, everyone - workers) if trains else (place - (everyone - workers), workers)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))  # vLLM reads them
    role_store = dist.PrefixStore("trainers" if trains else "workers", store)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=role_store, timeout=TIMEOUT, world_size=ranks, rank=rank)
    link = None
    if workers and (place == 0 or not trains):
        member, bucket_bytes = 0 if trains else 1 + rank, int(system.sync_bucket_mib * 2**20)
        link = WeightLink(dist.PrefixStore("weights", store), member, 1 + workers, device, bucket_bytes)

    yield Job(rank, ranks, device, dtype, trains, not (trains and workers), channel, link)
    if dist.is_initialized():  # vLLM ends the groups when it closes
        dist.destroy_process_group()
