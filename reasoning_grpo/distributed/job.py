"""This process's place among the ranks that torchrun started.

By default every rank trains and generates (colocated). With system.rollout_ranks, the last ranks only generate
and the rest only train (disaggregated). Each role then has a default process group of its own, so FSDP and vLLM
each see a job in which all ranks do the same.
"""

import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch
import torch.distributed as dist

from reasoning_grpo import activity
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.channel import TIMEOUT, Channel
from reasoning_grpo.distributed.devices import compute_dtype, device_type
from reasoning_grpo.distributed.layout import Layout

STORE_VARIABLE = "REASONING_GRPO_STORE"


@dataclass(frozen=True)
class Job:
    rank: int  # among the ranks of the same role
    ranks: int
    device: torch.device
    dtype: torch.dtype
    trains: bool
    generates: bool
    everyone: Channel
    feed: Channel | None  # for the weight sync: rank 0, and then the disaggregated rollout workers

    @property
    def is_main(self) -> bool:
        """Rank 0 reads the problems, dispatches the work and writes the records."""
        return self.everyone.rank == 0

    def broadcast(self, flag: bool) -> bool:
        """Return rank 0's flag on every rank."""
        return self.everyone.all_reduce_sum([self.is_main and flag]) != [0]

    def barrier(self) -> None:
        self.everyone.barrier()

    @property
    def precision(self) -> str:
        return "fp32" if self.dtype == torch.float32 else "bfloat16"


@contextmanager
def join_job(system: SystemConfig) -> Iterator[Job]:
    place, everyone = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device(device_type(system))
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
        activity.spins_while_waiting = True
    dtype = compute_dtype(system, device.type == "cpu")

    # A channel holds a socket for every other rank, which in a large job passes the usual limit of 1,024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    # On one host the ranks meet in a file, so that no port is opened to the network.
    meeting = f"file://{os.environ[STORE_VARIABLE]}" if STORE_VARIABLE in os.environ else "env://"
    store, _, _ = next(dist.rendezvous(meeting, place, everyone, timeout=TIMEOUT))
    store.set_timeout(TIMEOUT)
    if system.nodes > 1:
        use_routed_interface(store, place, everyone)
    channel = Channel(dist.PrefixStore("everyone", store), place, everyone)

    roles = Layout(everyone, system.rollout_ranks)
    trains, generates = place in roles.trainers, place in roles.generators
    peers = roles.trainers if trains else roles.generators
    rank, ranks = peers.index(place), len(peers)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))  # vLLM reads them
    role_store = dist.PrefixStore("trainers" if trains else "workers", store)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=role_store, timeout=TIMEOUT, world_size=ranks, rank=rank)
    feed = None
    if system.rollout_ranks and (place == 0 or generates):
        feed = Channel(dist.PrefixStore("feed", store), 1 + rank if generates else 0, 1 + system.rollout_ranks)

    yield Job(rank, ranks, device, dtype, trains, generates, channel, feed)
    if dist.is_initialized():  # vLLM ends the groups when it closes
        dist.destroy_process_group()


def use_routed_interface(store: dist.Store, place: int, everyone: int) -> None:
    """Tell gloo and vLLM the address at which other nodes reach this one. Its hostname often resolves to loopback."""
    on_node_0 = os.environ["GROUP_RANK"] == "0"
    # MASTER_ADDR may be node 0's own name, so that node looks for the way to the last.
    address = _source_address(store.get("last_address").decode() if on_node_0 else os.environ["MASTER_ADDR"])
    if place == everyone - 1:
        store.set("last_address", address)
    os.environ.setdefault("VLLM_HOST_IP", address)
    for interface, entries in psutil.net_if_addrs().items():
        if address in (entry.address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _source_address(peer: str) -> str:
    family, kind, _, _, destination = min(
        socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM), key=lambda entry: entry[0]
    )
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # only asks the kernel for a route; nothing is sent
        return probe.getsockname()[0]
