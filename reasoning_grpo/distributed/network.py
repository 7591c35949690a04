"""The address by which the other nodes reach this one. Its own hostname often resolves to loopback."""

import os
import socket

import psutil
import torch.distributed as dist


def use_routed_interface(store: dist.Store, place: int, everyone: int) -> None:
    """Tell gloo and vLLM, unless the user has."""
    first_node = os.environ["GROUP_RANK"] == "0"
    # MASTER_ADDR may be the first node's own name, so that node looks for the way to the last.
    address = _source_address(store.get("last_address").decode() if first_node else os.environ["MASTER_ADDR"])
    if place == everyone - 1:
        store.set("last_address", address)
    os.environ.setdefault("VLLM_HOST_IP", address)
    for interface, entries in psutil.net_if_addrs().items():
        if address in (entry.address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _source_address(peer: str) -> str:
    family, kind, _, _, destination = min(socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM), key=lambda one: one[0])
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # only asks the kernel for a route; nothing is sent
        return probe.getsockname()[0]
