"""How the nodes' launchers agree among themselves, before any rank has started."""

import json
import secrets
import time
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

from torch.distributed import DistError, TCPStore

from reasoning_grpo.errors import BadInput, RunFailed, first_line
from reasoning_grpo.runtime.launch.nodes import Node

SECONDS_TO_APPEAR = 15


class Launchers:
    def __init__(self, node: Node, nodes: int, seconds: float) -> None:
        self._node, self._nodes, self._patience = node, nodes, timedelta(seconds=seconds)
        self._store: TCPStore | None = None
        self._rounds = count()

    def all_gather(self, value: Any) -> list[Any]:
        if self._nodes == 1:
            return [value]
        node, turn = self._node, next(self._rounds)
        try:
            if self._store is None:
                # As a second tenant, torchrun can then use the same port.
                self._store = TCPStore(
                    node.main_address, node.main_port, self._nodes, node.is_main, self._patience, multi_tenant=True
                )
                self._store.set_timeout(4 * self._patience)  # a node's ranks may end long after another's
            self._store.set(f"{turn}/{node.number}", json.dumps(value))
            values = [json.loads(self._store.get(f"{turn}/{number}")) for number in range(self._nodes)]
            # The first node holds the store, so it must be the last to leave.
            if not node.is_main:
                self._store.set(f"{turn}/{node.number}/read", "")
            else:
                self._store.wait([f"{turn}/{number}/read" for number in range(1, self._nodes)])
        except DistError as error:
            reason = first_line(error)
            raise RunFailed(
                f"The nodes did not meet at {node.main_address}:{node.main_port} ({reason}).",
                "Check that every node started, and that the port is free.",
            ) from error
        return values

    def require_shared(self, folder: Path) -> None:
        """The first node leaves a mark in the folder, which each of the others must see."""
        mark = folder / f".shared-{self.all_gather(secrets.token_hex(8))[0]}"
        if self._node.is_main:
            mark.touch()
        try:
            self.all_gather(None)
            deadline = time.monotonic() + SECONDS_TO_APPEAR
            # A listing makes a network file system look again.
            while not (is_seen := mark in folder.glob(".*")) and time.monotonic() < deadline:
                time.sleep(0.5)
            seen = self.all_gather(is_seen)
        finally:
            if self._node.is_main:
                mark.unlink()
        if not all(seen):
            raise BadInput(
                f"output_dir: node {seen.index(False)} does not see what the first node writes there.",
                "Give every node the same folder, on a file system that they all share.",
                key="output_dir",
            )
