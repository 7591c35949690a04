"""Grading within an engine that spans ranks."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from reasoning_grpo.distributed.channel import TIMEOUT
from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier.extraction import Extraction
from reasoning_grpo.verifier.grading import Pair, Verifier


class PeerGrading:
    """The ranks of one engine split its answers and share the verdicts.

    Were one to time out where another did not, they could ask for different candidates, and hang.
    """

    def __init__(self, verifier: Verifier, peers: int) -> None:
        self._verifier = verifier
        self._peers = peers
        self._group, _ = dist.new_subgroups(peers, backend="gloo", timeout=TIMEOUT)

    def grade(self, cases: Sequence[Pair], extraction: Extraction) -> list[Verdict]:
        peers = self._peers
        parts: list[Any] = [None] * peers
        own = self._verifier.grade(cases[dist.get_rank(self._group) :: peers], extraction)
        dist.all_gather_object(parts, own, group=self._group)
        return [parts[index % peers][index // peers] for index in range(len(cases))]
