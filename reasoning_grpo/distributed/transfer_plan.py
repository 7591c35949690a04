"""Plan what a weight sync sends between which ranks. Every rank derives the plan from the model's config, once."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, groupby, product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.shards import overlap
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import (
    Bucket,
    buckets,
    buffer_names,
    expert_matrices,
    holds_experts,
    stored_tensors,
)


class ExpertExchange(NamedTuple):
    """One all-to-all for one stacked tensor. Each rollout rank gets the slice `turn` of its local experts."""

    name: str
    like: Tensor
    turn: slice

    @property
    def kind(self) -> tuple[torch.Size, int]:
        """Exchanges of one kind move the same pieces between the same ranks."""
        return self.like.shape, self.turn.start


class Piece(NamedTuple):
    experts: range
    rows: range


@dataclass(frozen=True)
class TransferPlan:
    layout: Layout
    transfers: list[Bucket | ExpertExchange]  # in the model's order; their tensors are shapes without memory
    tensors: dict[str, Tensor]  # each stored tensor's whole shape and transfer dtype, without memory
    names: list[str]  # of every matrix, in the order of the table of checksums
    buffers: frozenset[str] = frozenset()  # whole on every trainer

    def wanted(self, generator: int, transfer: ExpertExchange) -> range:
        place = generator - self.layout.generators.start
        return self.layout.engine.own_experts(place, len(transfer.like))[transfer.turn]

    def piece(self, trainer: int, generator: int, transfer: ExpertExchange) -> Piece:
        """Return what one rank sends to another, which is mostly nothing. Data-parallel replicas share the work."""
        layout = self.layout
        if trainer not in layout.trainers or generator not in layout.generators:
            return Piece(range(0), range(0))
        experts, rows = layout.local_expert_rows(trainer, *transfer.like.shape[:2])
        serves = trainer // layout.shards == layout.generators.index(generator) * layout.replicas // len(
            layout.generators
        )
        return Piece(overlap(experts, self.wanted(generator, transfer)) if serves else range(0), rows)

    def traffic(self) -> tuple[Counter[int], Counter[int]]:
        """Count the bytes that each rank sends and receives, assuming that gathers and broadcasts run in rings."""
        layout, sent, received = self.layout, Counter[int](), Counter[int]()
        dense = sum(tensor.nbytes for bucket in self.transfers if isinstance(bucket, list) for _, tensor in bucket)
        gatherers = range(layout.shards) if layout.rollout_ranks else layout.trainers
        for bytes_of in (sent, received):
            bytes_of.update(dict.fromkeys(gatherers, dense - dense // layout.shards))
        if layout.rollout_ranks:
            sent.update(dict.fromkeys([0, *layout.generators[:-1]], dense))
            received.update(dict.fromkeys(layout.generators, dense))
        exchanges = [transfer for transfer in self.transfers if isinstance(transfer, ExpertExchange)]
        alike = {transfer.kind: transfer for transfer in exchanges}
        for kind, times in Counter(transfer.kind for transfer in exchanges).items():
            for trainer, generator in product(layout.trainers, layout.generators):
                if trainer == generator:
                    continue
                experts, rows = self.piece(trainer, generator, alike[kind])
                size = times * len(experts) * len(rows) * kind[0][2] * alike[kind].like.itemsize
                sent[trainer] += size
                received[generator] += size
        return sent, received


def plan_transfers(model_folder: Path, layout: Layout, dtype: torch.dtype, bucket_mib: float) -> TransferPlan:
    model, limit = model_shape(model_folder).model, int(bucket_mib * 2**20)
    buffers = frozenset(buffer_names(model))
    tensors = {name: like if name in buffers else like.to(dtype) for name, like in stored_tensors(model).items()}
    transfers: list[Bucket | ExpertExchange] = []
    for are_experts, run in groupby(tensors.items(), lambda item: holds_experts(item[0])):
        if not are_experts:
            transfers += buckets(run, limit)
            continue
        for name, like in run:
            most, at_once = len(layout.engine.own_experts(0, len(like))), max(1, limit // like[0].nbytes)
            transfers += [
                ExpertExchange(name, like, slice(first, first + at_once)) for first in range(0, most, at_once)
            ]
    names = [
        matrix
        for name, like in tensors.items()
        for matrix in (
            chain(*(expert_matrices(name, expert) for expert in range(len(like)))) if holds_experts(name) else [name]
        )
    ]
    return TransferPlan(layout, transfers, tensors, names, buffers)
