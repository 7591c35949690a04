"""Carries weights from the first trainer to separate rollout workers, in buckets of bounded size."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.distributed.channel import Channel
from reasoning_grpo.models.weights import Bucket, WeightStream, buckets


class WeightLink:
    """Member 0 sends, and the others receive."""

    def __init__(self, store: dist.Store, member: int, members: int, device: torch.device, bucket_bytes: int) -> None:
        self._channel = Channel(store, member, members)
        self._bucket_bytes = bucket_bytes
        self._device, self._backend = self._channel.for_tensors(device)

    def send(self, weights: WeightStream) -> None:
        for bucket in buckets(weights, self._bucket_bytes):
            parts = [tensor.flatten() for _, tensor in bucket]
            flat = torch.cat(parts) if len(parts) > 1 else parts[0]
            self._channel.gather(({name: tensor.shape for name, tensor in bucket}, flat.dtype))
            self._backend.broadcast(flat.to(self._device), 0).wait()
        self._channel.gather(None)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        arriving = self._start_bucket()
        while arriving:
            bucket, transfer = arriving
            transfer.wait()
            arriving = self._start_bucket()  # it travels while the engine loads this one
            yield from bucket

    def _start_bucket(self) -> tuple[Bucket, Any] | None:
        header: Any = self._channel.gather(None)[0]
        if header is None:
            return None
        shapes, dtype = header
        sizes = [shape.numel() for shape in shapes.values()]
        # New each time, because vLLM holds on to a tensor until the rest of its layer has come.
        flat = torch.empty(sum(sizes), dtype=dtype, device=self._device)
        bucket = [(name, part.view(shapes[name])) for name, part in zip(shapes, flat.split(sizes), strict=True)]
        return bucket, self._backend.broadcast(flat, 0)
