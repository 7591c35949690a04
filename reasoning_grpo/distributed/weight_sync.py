"""The weight sync: stream the trainers' weights to the engines, and verify by checksums that all arrived.

Dense weights are all-gathered in buckets. If the rollout workers are disaggregated, rank 0 then broadcasts them.
Experts go straight from the trainers that hold their rows to the rollout ranks that need them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.shards import ShardedWeights, all_gather_rows, local_rows
from reasoning_grpo.distributed.transfer_plan import ExpertExchange, TransferPlan
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.weights import Bucket, Checksums, WeightStream, checkpoint_views, checksum, expert_matrices


class WeightSync:
    """Every rank calls `run`."""

    def __init__(self, job: Job, plan: TransferPlan) -> None:
        self._job, self._plan, self._layout = job, plan, plan.layout
        self._rank = rank = job.everyone.rank
        self._shard_group = None
        if job.trains and plan.layout.shards > 1:
            self._shard_group = plan.layout.meshes(job.device.type)[0].get_group("shard")
        self._expected = [name for part in plan.transfers for name in self._names(part)] if job.generates else []
        # What goes to each rank and comes from each, by the kind of exchange. A model has few kinds.
        kinds = {part.kind: part for part in plan.transfers if isinstance(part, ExpertExchange)}
        peers = range(plan.layout.ranks)
        self._sends = {kind: [plan.piece(rank, peer, part) for peer in peers] for kind, part in kinds.items()}
        self._gets = {kind: [plan.piece(peer, rank, part) for peer in peers] for kind, part in kinds.items()}

    def connect(self) -> None:
        """Open the connections between disaggregated trainers and rollout workers."""
        if self._sends:
            self._job.everyone.connect(self._job.device)
        if self._job.feed:
            self._job.feed.connect(self._job.device)

    def run(
        self, weights: ShardedWeights | None, version: int, load: Callable[[WeightStream], Checksums] | None
    ) -> None:
        """Trainers pass `weights`. Rollout workers pass `load`, which returns the checksums of what it loaded."""
        (behind,) = self._job.everyone.all_reduce_max([abs(version - weights.version) if weights else 0])
        if behind:
            raise RunFailed(f"The weight sync of version {version} carries another version, {behind:g} away.")
        sent = Checksums()
        stream = self._stream(partial(self._local_shard, weights, sent))
        loaded = load(stream) if load else {}
        deque(stream, maxlen=0)  # a rank that only trains sends by reading the stream
        self._verify(self._added_up(sent), loaded, version)

    def _stream(self, shard_of: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        job, transfers, prefetched, experts = self._job, self._plan.transfers, None, None
        for transfer, following in zip_longest(transfers, transfers[1:]):
            if isinstance(transfer, ExpertExchange):
                if job.trains and transfer.turn.start == 0:
                    experts = shard_of(transfer.name)
                yield from self._exchange_experts(transfer, experts)
            elif job.trains and job.generates:
                yield from self._all_gather({name: shard_of(name) for name, _ in transfer}).items()
            elif job.trains:
                self._send({name: shard_of(name) for name, _ in transfer})
            else:
                bucket, arrival = prefetched or self._receive(transfer)
                arrival.wait()
                # The next bucket travels while the engine loads this one.
                prefetched = self._receive(following) if isinstance(following, list) else None
                yield from bucket

    def _local_shard(self, weights: ShardedWeights | None, sent: Checksums, name: str) -> Tensor:
        """Return this rank's shard in the transfer dtype. The first replica notes its checksums before it is sent."""
        assert weights
        like = self._plan.tensors[name]
        shard = weights.shard(name).to(like.dtype)
        if self._rank < (1 if name in self._plan.buffers else self._layout.shards):
            for rows in local_rows(name, shard, like.shape, self._layout, self._rank):
                sent[rows.name] = checksum(rows.view, rows.first_row)
        return shard

    def _all_gather(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in shards if name not in self._plan.buffers]
        if self._shard_group is None or not names:
            return shards
        shapes = [self._plan.tensors[name].shape for name in names]
        gathered = all_gather_rows([shards[name] for name in names], shapes, self._shard_group)
        return shards | dict(zip(names, gathered, strict=True))

    def _send(self, shards: dict[str, Tensor]) -> None:
        if self._rank < self._layout.shards:  # one replica is enough
            parts = [tensor.flatten() for tensor in self._all_gather(shards).values()]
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

    def _exchange_experts(self, transfer: ExpertExchange, stacked: Tensor | None) -> Iterator[tuple[str, Tensor]]:
        place, backend = self._job.everyone.for_tensors(self._job.device)
        like, sends, gets = transfer.like, self._sends[transfer.kind], self._gets[transfer.kind]
        parts = [like.new_empty(0, device=place)]
        if stacked is not None:
            first = self._layout.local_expert_rows(self._rank, *like.shape[:2])[0].start
            parts += [stacked[span.start - first : span.stop - first].to(place).flatten() for span, _ in sends if span]
        out_sizes, in_sizes = (
            [len(piece.experts) * len(piece.rows) * like.shape[2] for piece in pieces] for pieces in (sends, gets)
        )
        arrived = like.new_empty(sum(in_sizes), device=place)
        backend.alltoall_base(arrived, torch.cat(parts), in_sizes, out_sizes).wait()
        if self._job.generates and (wanted := self._plan.wanted(self._rank, transfer)):
            assembled = like.new_empty(len(wanted), *like.shape[1:], device=place)
            for (experts, rows), part in zip(gets, arrived.split(in_sizes), strict=True):
                if len(part):
                    slot = assembled[experts.start - wanted.start : experts.stop - wanted.start, rows.start : rows.stop]
                    slot.copy_(part.view(slot.shape))
            yield from checkpoint_views(transfer.name, assembled, wanted.start)

    def _added_up(self, sums: Checksums) -> dict[str, int]:
        values = _read(sums)
        table = torch.tensor([values.get(name, 0) for name in self._plan.names])
        self._job.everyone.backend.allreduce(table).wait()
        return dict(zip(self._plan.names, table.tolist(), strict=True))

    def _verify(self, sent: dict[str, int], loaded: Checksums, version: int) -> None:
        values = _read(loaded)
        if missing := [name for name in self._expected if name not in values]:
            raise RunFailed(
                f"The weight sync of version {version} left out {len(missing)} tensors, such as {missing[0]}."
            )
        if wrong := [name for name in self._expected if values[name] != sent[name]]:
            raise RunFailed(
                f"The weight sync of version {version} failed: the engine loaded {len(wrong)} tensors whose checksums "
                f"are not the trainers', such as {wrong[0]}. They are stale, misplaced or damaged."
            )

    def _names(self, transfer: Bucket | ExpertExchange) -> list[str]:
        if isinstance(transfer, list):
            return [name for name, _ in transfer]
        return [
            name
            for expert in self._plan.wanted(self._rank, transfer)
            for name in expert_matrices(transfer.name, expert)
        ]


def _read(sums: Checksums) -> dict[str, int]:
    """Read the checksums with one wait for the device."""
    return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}
