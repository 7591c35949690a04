"""The model under FSDP2: fp32 shards, gathered a layer at a time in the precision of computation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.models.weights import checkpoint_views, empty_model, holds_experts, stored_tensors
from reasoning_grpo.training.attention import IMPLEMENTATION, packed_attention
from reasoning_grpo.training.loading import load_shards, local_rows, rows_in_a_shard
from reasoning_grpo.training.logprobs import target_logprobs
from reasoning_grpo.training.packing import Pack, padded, to_device


class Policy(nn.Module):
    def __init__(self, model: Any, config: Config, job: Job) -> None:
        super().__init__()
        self.model = model
        self._job = job
        self._temperature = config.rollout.temperature
        self._compiled = config.system.compile

    def forward(self, pack: Pack) -> Tensor:
        """The log-prob of each of the pack's targets."""
        device = self._job.device
        if self._compiled or device.type == "cuda":
            pack = padded(pack)
        hidden = self.model.model(
            input_ids=to_device(pack.input_ids, device)[None],
            position_ids=to_device(pack.positions, device)[None],
            attend=packed_attention(pack.ends, device),
            use_cache=False,
        ).last_hidden_state[0]
        projection = self.model.lm_head.weight
        return target_logprobs(hidden, projection, pack.predictors, pack.targets, self._temperature, self._compiled)

    def copy_weights(self, source: "Policy") -> None:
        """Shard to shard. `stored_tensors` also makes FSDP drop what it gathered, which would now be stale."""
        for own, theirs in zip(stored_tensors(self.model).values(), stored_tensors(source.model).values(), strict=True):
            own.copy_(theirs)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, gathered one at a time. Every rank must read the stream to its end."""
        for name, tensor in stored_tensors(self.model).items():
            if not isinstance(tensor, DTensor):
                yield from checkpoint_views(name, tensor)
            elif holds_experts(name):
                yield from _experts_in_turn(name, tensor, self._job.dtype)
            else:
                yield name, whole(tensor.to(self._job.dtype))


def _experts_in_turn(name: str, stacked: DTensor, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Each from the rank that holds it: a whole layer of them can be larger than a device."""
    shard, first = local_rows(stacked)
    group = stacked.device_mesh.get_group("shard")
    for expert in range(len(stacked)):
        piece = shard.new_empty(1, *stacked.shape[1:], dtype=dtype)
        if first <= expert < first + len(shard):
            piece.copy_(shard[expert - first])
        dist.broadcast(piece, group=group, group_src=expert // rows_in_a_shard(stacked))
        yield from checkpoint_views(name, piece, expert)


def load_policy(folder: Path, config: Config, job: Job) -> Policy:
    """Built on the meta device and loaded by shards, so that no rank holds the whole model."""
    model = empty_model(folder, attn_implementation=IMPLEMENTATION)
    policy = Policy(model, config, job)
    if config.system.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})

    # Or sizes that happen to be equal at first are compiled as one, and again when they differ.
    torch.fx.experimental._config.use_duck_shape = False
    if config.system.compile:
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    # One rank in fp32 has nothing to shard or cast, and FSDP's copies would take a third of its time.
    if job.ranks > 1 or job.dtype != torch.float32:
        _shard(policy, job, config.system.shard_ranks or job.ranks)

    policy.to_empty(device=job.device)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(job.device)  # no file holds its buffers
    load_shards(model, folder)
    return policy


def _shard(policy: Policy, job: Job, shards: int) -> None:
    """Neighbouring ranks share a copy of the model, and the copies only add up their gradients."""
    sizes = {"copy": job.ranks // shards, "shard": shards} if shards < job.ranks else {"shard": shards}
    mesh = init_device_mesh(job.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    precision = MixedPrecisionPolicy(job.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in policy.model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # The embedding and the output projection fall in this one unit, which keeps them tied.
    fully_shard(policy, mesh=mesh, mp_policy=precision)


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
