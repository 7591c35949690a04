"""What rehearse.py replaces in the trainer: all that reads values, or has no kernel for a CPU."""

from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.distributed._tools.fake_collectives  # lets collectives take fake tensors
from rehearsal_meter import Meter
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import _disable_current_modes

from reasoning_grpo.distributed.shards import local
from reasoning_grpo.training.fsdp import logprobs, policy, trainer
from reasoning_grpo.training.fsdp.experts import ParallelExperts


class Stage(ExitStack):
    def __init__(self, meter: Meter, skew: float, sequence_tokens: int) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._meter, self._skew, self._sequence_tokens = meter, skew, sequence_tokens

    def __enter__(self) -> Self:
        meter, resize, infer = (
            self._meter,
            torch.UntypedStorage.resize_,
            ShardingPropagator._propagate_tensor_meta_non_cached,
        )

        def weighed_resize(storage: torch.UntypedStorage, size: int) -> None:
            """Count a resize, which is how FSDP frees what it gathered."""
            resize(storage, size)
            meter.weigh(storage)

        def unweighed_inference(*arguments: Any) -> Any:
            """Leave out the whole tensors on which DTensor tries an operation to learn its result's shape."""
            with patch.object(meter, "paused", True):
                return infer(*arguments)

        for owner, name, stand_in in (
            (torch.UntypedStorage, "resize_", weighed_resize),
            (ShardingPropagator, "_propagate_tensor_meta_non_cached", unweighed_inference),
            (trainer, "pack_samples", self._on_real_tensors(trainer.pack_samples)),
            (policy.Policy, "to_empty", lambda module, device: self._make_fake(module)),
            (policy, "packed_attention", lambda ends, device: self._attend),
            (logprobs, "CPU_CHUNK_LOGITS", logprobs.DEVICE_CHUNK_LOGITS),
            (logprobs, "plan_chunks", self._on_real_tensors(logprobs.plan_chunks)),
            (logprobs._ChunkLogprobs, "forward", self._as_head(logprobs._ChunkLogprobs.forward)),
            (logprobs._ChunkLogprobs, "backward", self._as_head(logprobs._ChunkLogprobs.backward)),
            (ParallelExperts, "counts", lambda experts, chosen: self._even_counts(experts, chosen)),
        ):
            self.enter_context(patch.object(owner, name, stand_in))
        return self

    def use_kernels(self) -> None:
        """Count the passes of softmax_kernels.py: one reads the logits, and the other rewrites them."""

        def log_normalizers(logits: Tensor) -> Tensor:
            self._meter.launch(0, logits.nbytes)
            return logits.new_empty(len(logits), dtype=torch.float32)

        def target_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
            return logits[rows, targets].float() / temperature - log_normalizers(logits)[rows]

        def scale_probs(logits: Tensor, scales: Tensor, temperature: float) -> None:
            log_normalizers(logits)
            self._meter.launch(0, 2 * logits.nbytes)

        self.enter_context(patch.object(logprobs, "PLAIN_SOFTMAX", logprobs.Softmax(target_logprobs, scale_probs)))

    def _as_head(self, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            with patch.object(self._meter, "part", "head"):
                return function(*arguments)

        return staticmethod(call)

    def _make_fake(self, model: nn.Module) -> None:
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                with self.fake:
                    made = torch.empty(local(parameter).shape)
                    if isinstance(parameter, DTensor):
                        made = DTensor(made, parameter._spec, requires_grad=False)
                    module.register_parameter(name, nn.Parameter(made))
            for name, buffer in list(module.named_buffers(recurse=False)):
                with self.fake:
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        with self.fake:
            for unit in model.modules():
                if isinstance(unit, FSDPModule):
                    for group in unit._get_fsdp_state()._fsdp_param_groups:
                        for sharded in group.fsdp_params:
                            sharded.reset_sharded_param()

    def _on_real_tensors(self, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            with _disable_current_modes():
                return function(*arguments)

        return call

    def _even_counts(self, experts: ParallelExperts, chosen: Tensor) -> list[list[list[int]]]:
        ranks, count = experts._ranks, experts._count
        sent = [
            [len(range(rank * count // ranks + expert, chosen.numel(), count)) for expert in range(count // ranks)]
            for rank in range(ranks)
        ]
        return [sent, [[round(self._skew * tokens) for tokens in sent[0]]] * ranks]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        flops = query.shape[1] * query.shape[2] * self._sequence_tokens * (query.shape[3] + value.shape[3])
        return _FusedAttention.apply(query, key, value, self._meter, flops)


class _FusedAttention(torch.autograd.Function):
    """Keep and compute as much as a fused causal kernel does."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, meter: Meter, flops: int) -> Tensor:
        output = query.new_empty(*query.shape[:3], value.shape[3])
        context.save_for_backward(query, key, value, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        context.meter, context.flops = meter, flops
        meter.launch(flops, query.nbytes + key.nbytes + value.nbytes + output.nbytes)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        context.meter.launch(context.flops * 5 // 2, 2 * sum(tensor.nbytes for tensor in saved))
        return *map(torch.empty_like, saved[:3]), None, None
