"""A small engine for machines without vLLM, with continuous batching.

Requests that have the same tokens so far share one row of the batch. So a prompt runs once for its whole group, a row
splits when its completions diverge, and a finished one makes room for a waiting request. A decoding pass does no
Python work per row, and waits for the device once: to read the tokens that it sampled.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from reasoning_grpo.algorithm.sampling import sample_tokens
from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.families import FAMILIES
from reasoning_grpo.models.files import model_settings, require_fixed_rope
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

# Prompt tokens in one pass, and tokens in one block of the cache. On a CPU, few enough to stay in its caches.
CPU_PREFILL_TOKENS, DEVICE_PREFILL_TOKENS = 600, 8192
CPU_BLOCK_TOKENS, DEVICE_BLOCK_TOKENS = 32, 128
LAYER_TYPES = {"full_attention", "sliding_attention"}
# Not cuDNN's, which would build a plan for every new shape.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION_KERNELS)
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if not requests:
            return []
        batch = Batch(requests, self._block_tokens, self._max_blocks, self._max_requests)
        cache = PagedCache(self._device, batch.capacity, self._block_tokens, batch.max_tokens)
        logits: list[Tensor] = []  # in parts, with a row for each row of the cache
        logprobs = []
        while not batch.is_done:
            for prompts in _passes(batch.admit(first_row=len(cache.lengths)), self._prefill_tokens):
                logits.append(self._decoder.prefill(prompts, cache))
            tokens, of_pass = _sample(torch.cat(logits) if len(logits) > 1 else logits[0], batch, cache.upload)
            logprobs.append(of_pass)
            parents, inputs = batch.append(tokens.cpu().numpy(), self._stop_ids)
            cache.advance(parents)
            logits = [self._decoder.decode(cache.upload(inputs), cache)] if len(parents) else []
        return batch.completions(torch.cat(logprobs).cpu().numpy(), self._stop_ids)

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


def _passes(prompts: list[list[int]], tokens: int) -> Iterator[list[list[int]]]:
    """Divide prompts, which come longest first, into prefills of at most so many tokens or of one prompt."""
    while prompts:
        count = max(1, tokens // len(prompts[0]))
        yield prompts[:count]
        prompts = prompts[count:]


def _sample(logits: Tensor, batch: Batch, upload: Callable[[np.ndarray], Tensor]) -> tuple[Tensor, Tensor]:
    """Return each running request's next token and its log-prob: (rows, vocabulary) → (requests,) twice."""
    rows, (seeds, positions, temperatures) = upload(batch.rows), batch.draws()
    if not temperatures.any():
        return logits.argmax(-1)[rows], logits.new_zeros(len(rows), dtype=torch.float32)
    logits = logits.index_select(0, rows).float()
    tokens = sample_tokens(logits, *map(torch.from_numpy, (seeds, positions, temperatures)))
    # In place, since on a CPU a new tensor of this size costs more than a pass over it.
    if (temperatures != 1).any():
        logits /= upload(np.where(temperatures, temperatures, 1)[:, None])
    return tokens, torch.log_softmax(logits, -1, out=logits).gather(1, tokens[:, None])[:, 0]
