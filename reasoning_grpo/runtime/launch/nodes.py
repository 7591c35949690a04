"""This host's place in a job of several nodes, as the cluster's launcher gives it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput, BenchmarkError
from reasoning_grpo.runtime.launch.launchers import Launchers

# As they are set by hand, by Kubeflow, by an Indexed Job or a JobSet, and by Slurm.
NUMBERS = "NODE_RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID"
ADDRESSES = "MASTER_ADDR", "PET_MASTER_ADDR"
PORTS = "MASTER_PORT", "PET_MASTER_PORT"


@dataclass(frozen=True)
class Node:
    number: int = 0
    main_address: str = ""
    main_port: int = 0
    launchers: Launchers = field(default_factory=Launchers, compare=False)

    @property
    def is_main(self) -> bool:
        return self.number == 0

    def for_job(self, number: int) -> "Node":
        """Give each job of a series the next port, since the last job's may still be open."""
        return replace(self, main_port=self.main_port + number)


_joined: list[Node] = []  # this command's place in a job of several nodes, once it is known


def job_exit_status(status: int, error: BenchmarkError | None) -> int:
    """Return the status to exit with, which is the same on every node of a job."""
    if not _joined:
        return status
    shared = _joined.pop().launchers.exit_status(status, error)
    if shared != status:
        print(f"The job ended with status {shared}. Another node's output says why.", file=sys.stderr)
    return shared


def launcher_settings(overrides: Sequence[str]) -> list[str]:
    """Return overrides for the job's size from Kubeflow's variables, where the command line gives none."""
    if "PET_NNODES" not in os.environ:
        return []
    stated, per_node = os.environ["PET_NNODES"], os.environ.get("PET_NPROC_PER_NODE", "auto")
    fewest, _, most = stated.partition(":")
    if not fewest.isdecimal() or most not in ("", fewest):
        raise BadInput(f"PET_NNODES is {stated!r}, but a job cannot change its size.", "Give one number of nodes.")
    if not per_node.isdecimal():
        import torch

        per_node = str(max(torch.accelerator.device_count(), 1))
    sizes = {"system.nodes": int(fewest), "system.ranks": int(fewest) * int(per_node)}
    given = {override.partition("=")[0] for override in overrides}
    return [f"{key}={size}" for key, size in sizes.items() if key not in given]


def this_node(config: Config, copies_may_share: bool = False) -> Node:
    """Find this host's place in the job. With `copies_may_share`, several one-rank jobs may run side by side."""
    system = config.system
    _require_one_launcher_per_node(system.nodes, allows_copies=copies_may_share and system.ranks == 1)
    if system.nodes == 1:
        return Node()
    try:
        number, address, port = int(_first_set(NUMBERS)), _first_set(ADDRESSES), int(_first_set(PORTS))
    except (KeyError, ValueError) as error:
        raise BadInput(
            f"system.nodes is {system.nodes}.",
            "Start the job with scripts/run.sub or Kubeflow, or run this command on every node with NODE_RANK, "
            "MASTER_ADDR and MASTER_PORT set.",
        ) from error
    if not 0 <= number < system.nodes:
        raise BadInput(f"This is node {number}, but system.nodes is {system.nodes}.", "Count the nodes from 0.")
    if not config.output_dir:
        raise BadInput("A job on several nodes needs output_dir, on a file system that they all share.")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or a lost connection would print a native stack
    _joined[:] = [Node(number, address, port, Launchers(number, system.nodes, address, port))]
    return _joined[0]


def _require_one_launcher_per_node(nodes: int, allows_copies: bool) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise BadInput(
            "This command was started by torchrun, but it starts its own ranks.",
            "Leave torchrun out, and run the command once on each node, with system.ranks for the whole job.",
        )
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks not in ("1", str(nodes)) and not allows_copies:
        raise BadInput(
            f"srun started {tasks} tasks, where system.nodes is {nodes}. This command starts its own ranks.",
            "Use scripts/run.sub, or srun --ntasks-per-node=1 with system.nodes and system.ranks for the whole job.",
        )


def _first_set(names: Sequence[str]) -> str:
    for name in names:
        if os.environ.get(name):
            return os.environ[name]
    raise KeyError(names[0])
