"""This process's place among the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from reasoning_grpo.config.schema import SystemConfig

# Ranks wait for the slowest one's generation or evaluation. torchrun notices a dead rank at once.
TIMEOUT = timedelta(hours=2)
STORE_VARIABLE = "REASONING_GRPO_STORE"
T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    rank: int
    ranks: int
    device: torch.device
    dtype: torch.dtype
    host_group: Any  # gloo, so that Python objects never pass through device memory

    def gather(self, value: T) -> list[T]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def barrier(self) -> None:
        dist.barrier(self.host_group)


@contextmanager
def join_job(system: SystemConfig) -> Iterator[Job]:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    full_precision = system.precision == "fp32" or (system.precision == "auto" and device.type == "cpu")

    # On one host the ranks meet in a file, so that no port is opened to the network.
    meeting = f"file://{os.environ[STORE_VARIABLE]}" if STORE_VARIABLE in os.environ else "env://"
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, meeting, TIMEOUT, world_size=ranks, rank=rank)
    host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    yield Job(rank, ranks, device, torch.float32 if full_precision else torch.bfloat16, host_group)
    if dist.is_initialized():  # vLLM ends the groups when it closes
        dist.destroy_process_group()
