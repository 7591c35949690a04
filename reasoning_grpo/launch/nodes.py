"""This host's place in a job of several nodes, as the cluster's launcher gives it."""

import os
from dataclasses import dataclass, replace

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput


@dataclass(frozen=True)
class Node:
    number: int = 0
    first_address: str = ""
    first_port: int = 0

    @property
    def is_first(self) -> bool:
        return self.number == 0

    def for_job(self, number: int) -> "Node":
        """Each job of a series takes the next port, since the last one's may still be open."""
        return replace(self, first_port=self.first_port + number)


def this_node(config: Config) -> Node:
    system = config.system
    if system.nodes == 1:
        return Node()
    try:
        number = int(os.environ.get("NODE_RANK") or os.environ["SLURM_NODEID"])
        node = Node(number, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    except (KeyError, ValueError) as error:
        raise BadInput(
            f"system.nodes is {system.nodes}. Start the job with scripts/run.sub, or run this command on "
            "every node with NODE_RANK, MASTER_ADDR and MASTER_PORT set."
        ) from error
    if not 0 <= node.number < system.nodes:
        raise BadInput(f"This is node {node.number}, but system.nodes is {system.nodes}. Count the nodes from 0.")
    if not config.output_dir:
        raise BadInput("A job on several nodes needs output_dir, on a file system that they all share.")
    return node
