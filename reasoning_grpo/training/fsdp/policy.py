"""The model under FSDP2: fp32 shards, gathered a layer at a time in the precision of computation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.distributed.layout import Meshes
from reasoning_grpo.distributed.shards import local, local_rows
from reasoning_grpo.models.weights import empty_model, holds_experts, is_router, stored_tensors
from reasoning_grpo.training.fsdp.attention import IMPLEMENTATION, packed_attention
from reasoning_grpo.training.fsdp.experts import ParallelExperts
from reasoning_grpo.training.fsdp.logprobs import choose_softmax, map_logit_chunks, target_logprobs
from reasoning_grpo.training.fsdp.packing import Pack, padded
from reasoning_grpo.training.protocol import LogitsFunction, TrainerSetup


class Policy(nn.Module):
    def __init__(self, model: Any, setup: TrainerSetup) -> None:
        super().__init__()
        self.model = model
        self._device = setup.device
        self._layout = setup.layout
        self._temperature = setup.config.rollout.temperature
        self._compiled = setup.config.system.compile
        self._softmax = choose_softmax(setup.device, self._compiled)

    def forward(self, pack: Pack, head: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        """Return the completion tokens' log-probs, (tokens,), or else `head(last hidden states, output projection)`."""
        device = self._device
        if self._compiled or device.type == "cuda":
            pack = padded(pack)
        hidden = self.model.model(
            input_ids=to_device(pack.input_ids, device)[None],
            position_ids=to_device(pack.positions, device)[None],
            attend=packed_attention(pack.ends, device),
            use_cache=False,
        ).last_hidden_state[0]
        projection = self.model.lm_head.weight
        if head:
            return head(hidden, projection)
        logprobs = target_logprobs(hidden, projection, pack.predictors, pack.targets, self._temperature, self._softmax)
        return logprobs.index_select(0, to_device(pack.places, device))

    def map_logits(self, pack: Pack, function: LogitsFunction) -> Tensor:
        return self(pack, partial(map_logit_chunks, pack, function))

    def stored(self) -> dict[str, Tensor]:
        """Return the live weights. This also makes FSDP drop what it has gathered, which a change would leave stale."""
        return {name: self.as_stored(name, tensor) for name, tensor in stored_tensors(self.model).items()}

    def as_stored(self, name: str, tensor: Tensor) -> Tensor:
        """View a parameter, or a tensor of its shape, with the dimensions in a checkpoint's order."""
        return tensor.detach().transpose(0, 1) if self._layout.expert_ranks > 1 and holds_experts(name) else tensor

    def expect_more(self, micro_batches_follow: bool) -> None:
        """Put off whatever can wait for the step's last micro-batch."""
        if isinstance(self, FSDPModule):
            self.set_requires_gradient_sync(not (micro_batches_follow and self._layout.keeps_gathered))
            self.set_reshard_after_backward(not (micro_batches_follow and self._layout.keeps_gathered))
            self.set_requires_all_reduce(not micro_batches_follow)

    def expert_layers(self) -> list[nn.Module]:
        return [layer.mlp.experts for layer in self.model.model.layers if _has_experts(layer)]


def load_policy(setup: TrainerSetup, meshes: Meshes | None, frozen: bool = False) -> Policy:
    """Build on the meta device and load by shards, so that no rank holds the whole model."""
    config, model = setup.config, empty_model(setup.model_folder, attn_implementation=IMPLEMENTATION)
    policy = Policy(model, setup)
    layout = setup.layout
    if config.system.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})

    # Or sizes that happen to be equal at first are compiled as one, and again when they differ.
    torch.fx.experimental._config.use_duck_shape = False
    if config.system.compile:
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    if meshes:
        _shard(policy, meshes, setup.dtype, layout.keeps_gathered, frozen)
    elif frozen:  # no master weights are needed, and buffers keep their precision
        for parameter in model.parameters():
            parameter.data = parameter.data.to(setup.dtype)

    policy.to_empty(device=setup.device)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(setup.device)  # no file holds its buffers
    setup.read_starting_weights(
        rows
        for name, tensor in policy.stored().items()
        for rows in local_rows(name, local(tensor), tensor.shape, layout, dist.get_rank())
    )
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_(not frozen and not (config.optimizer.freeze_routers and is_router(name)))
    return policy


def _shard(policy: Policy, meshes: Meshes, dtype: torch.dtype, keeps_gathered: bool, frozen: bool) -> None:
    dense, sparse = meshes
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module, mesh: DeviceMesh, stays: bool = keeps_gathered) -> None:
        unit = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=not stays)
        # Each rank's loss is its share of the step's, so gradients add up. gloo needs to be told twice.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)

    for layer in policy.model.model.layers:
        if sparse and _has_experts(layer):
            layer.mlp.experts = ParallelExperts(layer.mlp.experts, sparse["expert"])
            shard(layer.mlp.experts, sparse[("copy", "rows") if sparse.ndim == 3 else "rows"])
        shard(layer, dense)
    # The embedding and the output projection fall in this one unit, which keeps them tied.
    # A backward pass starts there, so it stays gathered.
    shard(policy, dense, stays=keeps_gathered or not frozen)


def _has_experts(layer: nn.Module) -> bool:
    return any(holds_experts(name) for name, _ in layer.named_parameters())
