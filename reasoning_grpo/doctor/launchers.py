"""How the launchers of `doctor`'s nodes agree, so that all start the same checks and the first can report."""

import json
from datetime import timedelta
from itertools import count
from typing import Any

from torch.distributed import DistError, TCPStore

from reasoning_grpo.errors import RunFailed, first_line
from reasoning_grpo.launch.nodes import Node


class Launchers:
    def __init__(self, node: Node, nodes: int, seconds: float) -> None:
        self._node, self._nodes, self._patience = node, nodes, timedelta(seconds=seconds)
        self._store: TCPStore | None = None
        self._rounds = count()

    def gather(self, value: Any) -> list[Any]:
        if self._nodes == 1:
            return [value]
        node, turn = self._node, next(self._rounds)
        try:
            if self._store is None:
                self._store = TCPStore(node.first_address, node.first_port, self._nodes, node.is_first, self._patience)
                self._store.set_timeout(4 * self._patience)  # a node's ranks may end long after another's
            self._store.set(f"{turn}/{node.number}", json.dumps(value))
            values = [json.loads(self._store.get(f"{turn}/{number}")) for number in range(self._nodes)]
            # The first node holds the store, so it must be the last to leave.
            if not node.is_first:
                self._store.set(f"{turn}/{node.number}/read", "")
            else:
                self._store.wait([f"{turn}/{number}/read" for number in range(1, self._nodes)])
        except DistError as error:
            reason = first_line(error)
            raise RunFailed(f"The nodes did not meet at {node.first_address}:{node.first_port} ({reason}).") from error
        return values
