"""The model under FSDP2: fp32 shards, gathered a layer at a time in the precision of computation."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.job import Job
from reasoning_grpo.models.files import weight_files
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

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, gathered one at a time. Every rank must read the stream to its end."""
        for name, tensor in stored_tensors(self.model).items():
            if isinstance(tensor, DTensor):
                tensor = whole(tensor.to(self._job.dtype))
            yield from checkpoint_views(name, tensor)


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
        _shard(policy, job)

    computed_buffers = dict(model.named_buffers())  # such as rotary frequencies, which no file holds
    policy.to_empty(device=job.device)
    model.tie_weights()
    for name, buffer in model.named_buffers():
        buffer.copy_(computed_buffers[name])
    _load_shards(model, folder)
    return policy


def _shard(policy: Policy, job: Job) -> None:
    mesh = init_device_mesh(job.device.type, (job.ranks,))
    precision = MixedPrecisionPolicy(job.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in policy.model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # The embedding and the output projection fall in this one unit, which keeps them tied.
    fully_shard(policy, mesh=mesh, mp_policy=precision)


def _load_shards(model: Any, folder: Path) -> None:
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


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    if not isinstance(tensor, DTensor):
        return tensor, 0
    mesh = tensor.device_mesh
    rows_in_a_shard = -(-len(tensor) // mesh.size(-1))
    return tensor.to_local(), rows_in_a_shard * mesh.get_local_rank(mesh.ndim - 1)
