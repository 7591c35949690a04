"""Carries the trainers' weights to the engines, and checks that the stream which they took is whole.

Dense weights are gathered, and broadcast by the first trainer if the workers are separate. Experts go straight from
the trainers that hold their rows to the ranks that own them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.shards import ShardedWeights, gather_together, local, local_rows
from reasoning_grpo.distributed.transfer_plan import ExpertRound, TransferPlan
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.weights import Bucket, Checksums, WeightStream, checkpoint_views, checksum, expert_matrices


class WeightSync:
    """Every rank calls `run`."""

    def __init__(self, job: Job, plan: TransferPlan) -> None:
        self._job, self._plan, self._layout = job, plan, plan.layout
        self._place = place = job.everyone.rank
        everyone = range(plan.layout.ranks)
        self._own_names = [name for one in plan.transfers for name in self._names(one)] if job.generates else []
        # What goes to each rank and comes from each, by the kind of round. A model has few kinds.
        kinds = {one.kind: one for one in plan.transfers if isinstance(one, ExpertRound)}
        self._sends = {kind: [plan.piece(place, peer, one) for peer in everyone] for kind, one in kinds.items()}
        self._gets = {kind: [plan.piece(peer, place, one) for peer in everyone] for kind, one in kinds.items()}

    def run(
        self, weights: ShardedWeights | None, version: int, load: Callable[[WeightStream], Checksums] | None
    ) -> None:
        """Trainers give `weights`. Ranks that generate give `load`, which returns the checksums of what it loaded."""
        (behind,) = self._job.everyone.all_reduce_max([abs(version - weights.version) if weights else 0])
        if behind:
            raise RunFailed(f"The weight sync of version {version} carries another version, {behind:g} away.")
        sent = Checksums()
        stream = self._stream(partial(self._own_part, weights, sent))
        loaded = load(stream) if load else {}
        deque(stream, maxlen=0)  # a rank that only trains sends by reading it
        self._verify(self._added_up(sent), loaded, version)

    def _stream(self, own_part: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        job, transfers, underway, experts = self._job, self._plan.transfers, None, None
        for transfer, following in zip_longest(transfers, transfers[1:]):
            if isinstance(transfer, ExpertRound):
                if job.trains and transfer.turn.start == 0:
                    experts = own_part(transfer.name)
                yield from self._exchange_experts(transfer, experts)
            elif job.trains and job.generates:
                names = [name for name, _ in transfer]
                yield from zip(names, gather_together([own_part(name) for name in names]), strict=True)
            elif job.trains:
                self._send([own_part(name) for name, _ in transfer])
            else:
                bucket, arrival = underway or self._receive(transfer)
                arrival.wait()
                # The next travels while the engine loads this one.
                underway = self._receive(following) if isinstance(following, list) else None
                yield from bucket

    def _own_part(self, weights: ShardedWeights | None, sent: Checksums, name: str) -> Tensor:
        """As it travels. The first copy of the model notes its checksums, apart from all that the transfer does."""
        assert weights
        tensor = weights.tensor(name).to(self._plan.dtypes[name])
        holders = self._layout.shards if isinstance(tensor, DTensor) else 1
        if self._place < holders:
            for rows in local_rows(name, tensor, self._layout, self._place):
                sent[rows.name] = checksum(rows.view, rows.first_row)
        return tensor

    def _send(self, shards: list[Tensor]) -> None:
        if self._place < self._layout.shards:  # one copy of the model is enough
            parts = [tensor.flatten() for tensor in gather_together(shards)]
            if self._job.feed:
                place, backend = self._job.feed.for_tensors(self._job.device)
                backend.broadcast((torch.cat(parts) if len(parts) > 1 else parts[0]).to(place), 0).wait()

    def _receive(self, planned: Bucket) -> tuple[Bucket, Any]:
        assert self._job.feed
        place, backend = self._job.feed.for_tensors(self._job.device)
        sizes = [like.numel() for _, like in planned]
        # New each time, because vLLM holds on to a tensor until the rest of its layer has come.
        flat = torch.empty(sum(sizes), dtype=planned[0][1].dtype, device=place)
        bucket = [(name, part.view(like.shape)) for (name, like), part in zip(planned, flat.split(sizes), strict=True)]
        return bucket, backend.broadcast(flat, 0)

    def _exchange_experts(self, transfer: ExpertRound, stacked: Tensor | None) -> Iterator[tuple[str, Tensor]]:
        place, backend = self._job.everyone.for_tensors(self._job.device)
        like, sends, gets = transfer.like, self._sends[transfer.kind], self._gets[transfer.kind]
        parts = [like.new_empty(0, device=place)]
        if stacked is not None:
            first, shard = self._layout.local_expert_rows(self._place, *like.shape[:2])[0].start, local(stacked)
            parts += [shard[one.start - first : one.stop - first].to(place).flatten() for one, _ in sends if one]
        out_sizes, in_sizes = (
            [len(one.experts) * len(one.rows) * like.shape[2] for one in pieces] for pieces in (sends, gets)
        )
        arrived = like.new_empty(sum(in_sizes), device=place)
        backend.alltoall_base(arrived, torch.cat(parts), in_sizes, out_sizes).wait()
        if self._job.generates and (wanted := self._plan.wanted(self._place, transfer)):
            own = like.new_empty(len(wanted), *like.shape[1:], device=place)
            for (experts, rows), part in zip(gets, arrived.split(in_sizes), strict=True):
                if len(part):
                    slot = own[experts.start - wanted.start : experts.stop - wanted.start, rows.start : rows.stop]
                    slot.copy_(part.view(slot.shape))
            yield from checkpoint_views(transfer.name, own, wanted.start)

    def _added_up(self, sums: Checksums) -> dict[str, int]:
        values = _read(sums)
        table = torch.tensor([values.get(name, 0) for name in self._plan.names])
        self._job.everyone.backend.allreduce(table).wait()
        return dict(zip(self._plan.names, table.tolist(), strict=True))

    def _verify(self, sent: dict[str, int], loaded: Checksums, version: int) -> None:
        values = _read(loaded)
        if missing := [name for name in self._own_names if name not in values]:
            raise RunFailed(
                f"The weight sync of version {version} left out {len(missing)} tensors, such as {missing[0]}."
            )
        if wrong := [name for name in self._own_names if values[name] != sent[name]]:
            raise RunFailed(
                f"The weight sync of version {version} failed: the engine loaded {len(wrong)} tensors whose checksums "
                f"are not the trainers', such as {wrong[0]}. They are stale, misplaced or damaged."
            )

    def _names(self, transfer: Bucket | ExpertRound) -> list[str]:
        if isinstance(transfer, list):
            return [name for name, _ in transfer]
        return [
            name for one in self._plan.wanted(self._place, transfer) for name in expert_matrices(transfer.name, one)
        ]


def _read(sums: Checksums) -> dict[str, int]:
    """With one wait for the device."""
    return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}
