"""Let the nodes' launchers agree among themselves: before the ranks start, and on the job's exit status."""

import json
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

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
