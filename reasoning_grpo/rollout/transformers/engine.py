"""A small engine for machines without vLLM, with continuous batching.

Requests that have the same tokens so far share one row of the batch. So a prompt runs once for its whole group, a row
splits when its completions diverge, and a finished one makes room for a waiting request. A decoding pass does no
Python work per row, and waits for the device once: to read the tokens that it sampled. An episode keeps its row
between its turns, so only a reply's own tokens are prefilled.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.families import FAMILIES
from reasoning_grpo.models.folders import model_settings, require_fixed_rope
from reasoning_grpo.models.weights import (
    Checksums,
    WeightStream,
    blank_model,
    checkpoint_tensors,
    checksummed,
    require_complete,
    stored_config,
)
from reasoning_grpo.records import Completion, Request
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.rollout.transformers.batch import Batch
from reasoning_grpo.rollout.transformers.decoders import FusedDecoder, PlainDecoder
from reasoning_grpo.rollout.transformers.paged_cache import PagedCache
from reasoning_grpo.rollout.transformers.session import TransformersSession

# Prompt tokens in one pass, and tokens in one block of the cache. On a CPU, few enough to stay in its caches.
CPU_PREFILL_TOKENS, DEVICE_PREFILL_TOKENS = 600, 8192
CPU_BLOCK_TOKENS, DEVICE_BLOCK_TOKENS = 32, 128
LAYER_TYPES = {"full_attention", "sliding_attention"}


class TransformersEngine:
    name = "transformers"

    def __init__(self, setup: EngineSetup) -> None:
        system, on_cpu = setup.system, setup.device.type == "cpu"
        self._device, self._stop_ids, self._max_requests = setup.device, setup.stop_ids, system.engine_sequences
        self._prefill_tokens = CPU_PREFILL_TOKENS if on_cpu else DEVICE_PREFILL_TOKENS
        self._block_tokens = CPU_BLOCK_TOKENS if on_cpu else DEVICE_BLOCK_TOKENS
        require_fixed_rope(setup.model_folder, setup.max_length)
        load = blank_model if setup.starts_blank else _load_whole
        self.model = load(setup.model_folder, dtype=setup.dtype).eval()
        if kinds := set(getattr(self.model.config, "layer_types", None) or ()) - LAYER_TYPES:
            raise BadInput(f"model.name: the Transformers engine cannot run {min(kinds)} layers. Use vLLM.")
        self.model.to(setup.device)
        self._weight_names = list(checkpoint_tensors(self.model))
        self.checksums = Checksums()

        family = FAMILIES.get(self.model.config.model_type)
        window = family and family.sliding_window(model_settings(setup.model_folder))
        is_like_llama = family and not family.has_latent_attention and (window or np.inf) >= setup.max_length
        weight_bytes = self.model.get_memory_footprint()
        self._decoder = FusedDecoder(self.model) if is_like_llama else PlainDecoder(self.model)

        # The cache gets the memory that the same keys give vLLM's.
        with torch.inference_mode():
            self._decoder.prefill([[0]], trial := PagedCache(setup.device, 1, self._block_tokens, 1))
        block_bytes = sum(store[0].nbytes for layer in trial.stores for store in layer)
        cache_bytes = system.engine_cpu_cache_gib * 2**30
        if not on_cpu:
            share = setup.layout.memory_share or system.engine_memory
            cache_bytes = share * (accelerator_bytes(system) or 0) - weight_bytes
        self._max_blocks = int(cache_bytes / block_bytes)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if not requests:
            return []
        session = self.open_session([len(request.prompt_ids) + request.max_new_tokens for request in requests])
        for number, request in enumerate(requests):
            session.submit(number, request)
        completions: dict[int, Completion] = {}
        while (ended := session.step()) is not None:
            completions |= ended
            for number in ended:
                session.release(number)
        return [completions[number] for number in range(len(requests))]

    def open_session(self, max_lengths: Sequence[int]) -> TransformersSession:
        batch = Batch(max_lengths, self._block_tokens, self._max_blocks, self._max_requests)
        cache = PagedCache(self._device, batch.capacity, self._block_tokens, batch.max_tokens)
        return TransformersSession(self._decoder, batch, cache, self._prefill_tokens, self._stop_ids)

    def load_weights(self, weights: WeightStream) -> None:
        own = checkpoint_tensors(self.model)
        for name, tensor in checksummed(require_complete(weights, self._weight_names), self.checksums):
            if name in own:
                own[name].copy_(tensor)
            if name in self._decoder.linears:
                self._decoder.linears[name].load(name, tensor)

    def sleep(self) -> None:
        for linear in self._decoder.linears.values():
            linear.free()

    def close(self) -> None:
        """Do nothing, since the engine holds only memory."""


def _load_whole(folder: Path, dtype: torch.dtype) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=stored_config(folder), dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:  # Transformers would draw them at random
        raise BadInput(f"model.name: the weights in {folder} lack {min(report['missing_keys'])}. Download them again.")
    return model
