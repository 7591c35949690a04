"""The model under FSDP2: fp32 shards, gathered a layer at a time in the precision of computation."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fp8_block, weight_files
from reasoning_grpo.models.weights import checkpoint_views, empty_model, holds_experts, stored_tensors
from reasoning_grpo.training.attention import IMPLEMENTATION, packed_attention
from reasoning_grpo.training.logprobs import target_logprobs
from reasoning_grpo.training.packing import Pack, to_device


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
    shard, first = _local_rows(stacked)
    group = stacked.device_mesh.get_group("shard")
    for expert in range(len(stacked)):
        piece = shard.new_empty(1, *stacked.shape[1:], dtype=dtype)
        if first <= expert < first + len(shard):
            piece.copy_(shard[expert - first])
        dist.broadcast(piece, group=group, group_src=expert // _rows_in_a_shard(stacked))
        yield from checkpoint_views(name, piece, expert)


def load_policy(folder: Path, config: Config, job: Job) -> Policy:
    """Built on the meta device and loaded by shards, so that no rank holds the whole model."""
    model = empty_model(folder, attn_implementation=IMPLEMENTATION)
    policy = Policy(model, config, job)
    if config.system.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})

    if config.system.compile:
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    # One rank in fp32 has nothing to shard or cast, and FSDP's copies would take a third of its time.
    if job.ranks > 1 or job.dtype != torch.float32:
        _shard(policy, job, config.system.shard_ranks or job.ranks)

    policy.to_empty(device=job.device)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(job.device)  # no file holds its buffers
    _load_shards(model, folder)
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


def _load_shards(model: Any, folder: Path) -> None:
    block = fp8_block(folder)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict
        for name, tensor in stored_tensors(model).items():
            shard, first_row = _local_rows(tensor)
            rows = slice(None) if holds_experts(name) else slice(first_row, first_row + len(shard))
            for stored_name, view in checkpoint_views(name, shard, first_row):
                if stored_name not in file_of:
                    raise BadInput(f"model.name: the weights in {folder} lack {stored_name}. Download them again.")
                if view.numel():
                    view.copy_(file_of[stored_name].get_slice(stored_name)[rows])
                    if block and (scale := f"{stored_name}_scale_inv") in file_of:
                        _apply_scales(view, file_of[scale].get_tensor(scale), block, rows.start or 0)


def _apply_scales(rows: Tensor, scales: Tensor, block: list[int], first_row: int) -> None:
    row_blocks = torch.arange(first_row, first_row + len(rows)) // block[0]
    rows *= scales[row_blocks][:, torch.arange(rows.shape[1]) // block[1]].to(rows.device)


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    if not isinstance(tensor, DTensor):
        return tensor, 0
    return tensor.to_local(), _rows_in_a_shard(tensor) * tensor.device_mesh.get_local_rank("shard")


def _rows_in_a_shard(tensor: DTensor) -> int:
    return -(-len(tensor) // tensor.device_mesh.size(-1))
