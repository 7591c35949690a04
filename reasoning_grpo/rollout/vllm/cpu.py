"""What vLLM's CPU backend needs beyond the GPU's."""

import os
from typing import Any

from torch import Tensor
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self) -> None:
        # vLLM names its shared memory after this, so under torchrun all jobs on a host would share
        # one name. Ranks whose names differ use gloo instead.
        if self.parallel_config.distributed_executor_backend == "external_launcher":
            self.distributed_init_method = f"env://{os.getpid()}"
        if self.speculative_config:
            rejection_sampler.expand_batch_to_tokens = _expand_to_draft_tokens
        super().init_device()

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        _use_own_experts(self.get_model())

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        super().reload_weights(*arguments, **options)
        repack_weights(self.get_model())


def _expand_to_draft_tokens(
    x: Tensor, cu_num_tokens: Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Repeat each request's value for its draft tokens: (requests,) → (num_tokens,).

    The CPU's kernel writes to an int64 copy of its output, so temperatures would be uninitialized memory.
    """
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)


class _OwnExperts:
    """A wrapper that adds expert parallelism to the CPU's MoE kernel, which assumes that a rank holds all experts."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def apply(self, *, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None, **arguments: Any) -> Any:
        if expert_map is not None:
            own = expert_map[topk_ids]  # -1 for another rank's, which gets no weight here
            topk_ids, topk_weights = own.clamp(min=0).to(topk_ids.dtype), topk_weights * (own >= 0)
        return self._kernel.apply(topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **arguments)


def _use_own_experts(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            runner = layer.quant_method.moe_kernel.impl
            if not isinstance(runner.fused_experts, _OwnExperts):
                runner.fused_experts = _OwnExperts(runner.fused_experts)


def repack_weights(model: Any) -> None:
    """Refresh the CPU kernels' packed copies of a tied head and of experts, which a reload leaves stale."""
    if model.config.tie_word_embeddings:
        model.lm_head.cpu_linear = model.model.embed_tokens.cpu_linear  # the same matrix, freshly packed
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
    _use_own_experts(model)  # a reload builds new kernels
