"""The stated rates from which times are estimated."""

from dataclasses import dataclass

from reasoning_grpo.config.schema import SystemConfig


@dataclass(frozen=True)
class Rates:
    """Of one device. The links' are in GB/s each way."""

    network_gb: float
    tflops: float
    memory_gb: float
    nvlink_gb: float

    def direct(self, system: SystemConfig, ranks: int) -> float:
        """Bytes a second among so many neighbouring ranks, if each sends to each."""
        return 1e9 * (self.nvlink_gb if _within_a_node(system, ranks) else self.network_gb)

    def ring(self, system: SystemConfig, ranks: int, stride: int = 1) -> float:
        """Bytes a second in a gather or a reduction. A node's members of the ring share what crosses the network."""
        if _within_a_node(system, ranks * stride):
            return 1e9 * self.nvlink_gb
        members = max(1, system.ranks_per_node // stride)
        return 1e9 * min(self.nvlink_gb, members * self.network_gb)


def _within_a_node(system: SystemConfig, neighbours: int) -> bool:
    return system.nodes == 1 or system.ranks_per_node % neighbours == 0
