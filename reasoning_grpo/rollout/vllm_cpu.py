"""What vLLM's CPU backend needs beyond the GPU's."""

import os
from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self) -> None:
        # vLLM names its shared memory after this, so under torchrun all jobs on a host would share
        # one name. Ranks whose names differ use gloo instead.
        self.distributed_init_method = f"env://{os.getpid()}"
        super().init_device()


def repack_weights(model: Any) -> None:
    """CPU kernels keep packed copies of a tied head and of experts, which a reload leaves stale."""
    if model.config.tie_word_embeddings:
        model.lm_head.cpu_linear = model.model.embed_tokens.cpu_linear  # the same matrix, freshly packed
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
