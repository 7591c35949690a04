"""This host's place in a job of several nodes, and how their launchers agree before and after the ranks run."""

import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.errors import (
    BadInput,
    BenchmarkError,
    Interrupted,
    LostPeer,
    RunFailed,
    error_from_json,
    error_to_json,
    first_line,
)

SECONDS_TO_MEET = 1800
SECONDS_TO_APPEAR = 15  # for a file on a shared file system
SECONDS_TO_REPORT = 15  # for a node's exit status, once another node has ended
FAILURE, STATUS = "launchers/failure", "launchers/status"
# As they are set by hand, by Kubeflow, by an Indexed Job or a JobSet, and by Slurm.
NUMBERS = "NODE_RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID"
ADDRESSES = "MASTER_ADDR", "PET_MASTER_ADDR"
PORTS = "MASTER_PORT", "PET_MASTER_PORT"


class Launchers:
    """A key-value store that node 0 serves for as long as its command runs. On one node, nothing is opened."""

    def __init__(self, number: int = 0, nodes: int = 1, address: str = "", port: int = 0) -> None:
        self._number, self._nodes, self._address, self._port = number, nodes, address, port
        self._store: Any = None
        self._turns = count()
        self._have_met = False

    def all_gather(self, value: Any, seconds: float = 4 * SECONDS_TO_MEET) -> list[Any]:
        """Return every node's value, which must be JSON. If another node fails first, raise its error."""
        if self._nodes == 1:
            return [value]
        turn = next(self._turns)
        keys = [f"launchers/{turn}/{number}" for number in range(self._nodes)]
        try:
            store = self._connect(seconds)
            store.set(keys[self._number], json.dumps(value))
            _wait_until(lambda: store.check(keys) or store.check([FAILURE]), seconds)
            if store.check(keys):
                self._have_met = True
                return [json.loads(store.get(key)) for key in keys]
            if store.check([FAILURE]):
                raise error_from_json(store.get(FAILURE))
            raise TimeoutError(f"one did not come in {seconds:g} s")
        except (RuntimeError, TimeoutError) as error:  # torch's DistError is a RuntimeError
            raise LostPeer(
                f"The nodes did not meet at {self._address}:{self._port} ({first_line(error)}).",
                "Check that every node started, and that the port is free.",
            ) from error

    def require_shared(self, folder: Path) -> None:
        """Leave a file in the folder on node 0, and fail unless every other node sees it."""
        marker = folder / f".shared-{self.all_gather(secrets.token_hex(8), SECONDS_TO_MEET)[0]}"
        if self._number == 0:
            marker.touch()
        try:
            self.all_gather(None)
            # A listing makes a network file system look again.
            seen = self.all_gather(_wait_until(lambda: marker in folder.glob(".*"), SECONDS_TO_APPEAR))
        finally:
            if self._number == 0:
                marker.unlink()
        if not all(seen):
            raise BadInput(
                f"output_dir: node {seen.index(False)} does not see what node 0 writes there.",
                "Give every node the same folder, on a file system that they all share.",
                key="output_dir",
            )

    def exit_status(self, status: int, error: BenchmarkError | None) -> int:
        """Return the whole job's status: node 0's, unless node 0 only lost touch with a node that knows the cause."""
        if self._nodes == 1 or isinstance(error, Interrupted):  # a signal must not wait for the other nodes
            return status
        try:
            store = self._connect(SECONDS_TO_REPORT if error else SECONDS_TO_MEET)
            if error and not isinstance(error, LostPeer):
                store.compare_set(FAILURE, "", error_to_json(error))
            store.set(f"{STATUS}/{self._number}/ended", "")
            return self._publish_status(status, error) if self._number == 0 else self._receive_status(error)
        except (RuntimeError, TimeoutError):
            return status if error or self._number == 0 else RunFailed.exit_status

    def _publish_status(self, status: int, error: BenchmarkError | None) -> int:
        store, others = self._store, range(1, self._nodes)
        patience = SECONDS_TO_REPORT if error or self._have_met else SECONDS_TO_MEET
        _wait_until(lambda: store.check([f"{STATUS}/{number}/ended" for number in others]), patience)
        if isinstance(error, LostPeer) and store.check([FAILURE]):
            status = error_from_json(store.get(FAILURE)).exit_status
        store.set(STATUS, str(status))
        # The store ends with this process, so wait until the nodes that are alive have read it.
        readers = [f"{STATUS}/{number}/read" for number in others if store.check([f"{STATUS}/{number}/ended"])]
        _wait_until(lambda: not readers or store.check(readers), SECONDS_TO_REPORT)
        return status

    def _receive_status(self, error: BenchmarkError | None) -> int:
        """Wait while node 0 checks and reports the result. If it dies, the store raises at once."""
        if not _wait_until(lambda: self._store.check([STATUS]), 8 * SECONDS_TO_REPORT if error else float("inf")):
            raise TimeoutError
        status = int(self._store.get(STATUS))
        with suppress(RuntimeError):
            self._store.set(f"{STATUS}/{self._number}/read", "")
        return status

    def _connect(self, seconds: float) -> Any:
        if self._store is None:
            from torch.distributed import TCPStore  # slow to import

            # torch would wait in native code, where no signal is handled, and print a stack for each attempt.
            if self._number and not _wait_until(self._is_served, seconds):
                raise TimeoutError(f"node 0 did not answer in {seconds:g} s")
            # As a second tenant, torchrun can use the same port.
            self._store = TCPStore(
                self._address, self._port, is_master=self._number == 0, wait_for_workers=False, multi_tenant=True
            )
        return self._store

    def _is_served(self) -> bool:
        try:
            socket.create_connection((self._address, self._port), timeout=5).close()
        except OSError:
            return False
        return True


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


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
