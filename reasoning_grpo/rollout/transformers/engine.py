"""A small engine for machines without vLLM.

Requests that have the same tokens so far share one row of the batch. So a prompt runs once for
its whole group, a row splits when its completions diverge, and a finished one leaves the batch.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, DynamicCache

from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.families import FAMILIES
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
from reasoning_grpo.rollout.transformers.kernels import GROUPED_ATTENTION, PackedLinear, pack_linear_layers
from reasoning_grpo.rollout.transformers.row_cache import RowCache, assign_rows

# Prompt tokens in one pass. On a CPU, few enough for the activations to stay in its caches.
CPU_PREFILL_TOKENS = 600
DEVICE_PREFILL_TOKENS = 8192
LAYER_TYPES = {"full_attention", "sliding_attention"}
Prompt = tuple[int, ...]


class TransformersEngine:
    name = "transformers"

    def __init__(self, setup: EngineSetup) -> None:
        self._device = setup.device
        self._stop_ids = set(setup.stop_ids)
        self._batch_size = setup.system.engine_sequences
        self._prefill_tokens = CPU_PREFILL_TOKENS if setup.device.type == "cpu" else DEVICE_PREFILL_TOKENS
        load = blank_model if setup.starts_blank else _load_whole
        self.model = load(setup.model_folder, dtype=setup.dtype).eval()
        if kinds := set(getattr(self.model.config, "layer_types", None) or ()) - LAYER_TYPES:
            raise BadInput(f"model.name: the Transformers engine cannot run {min(kinds)} layers. Use vLLM.")
        self.model.to(setup.device)
        self._weight_names = list(checkpoint_tensors(self.model))
        self.checksums = Checksums()
        self._packed: dict[str, PackedLinear] = {}
        if self.model.config.model_type in FAMILIES:  # any other model can still be evaluated, as it is
            self.model.set_attn_implementation(GROUPED_ATTENTION)
            self._packed = pack_linear_layers(self.model)
        if self._packed and self.model.config.tie_word_embeddings:
            self._packed["model.embed_tokens.weight"] = self._packed.pop("lm_head.weight")

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        order = sorted(range(len(requests)), key=lambda i: (-len(requests[i].prompt_ids), requests[i].prompt_ids))
        completions: dict[int, Completion] = {}
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            completions.update(zip(batch, self._generate_batch([requests[i] for i in batch]), strict=True))
        return [completions[index] for index in range(len(requests))]

    def load_weights(self, weights: WeightStream) -> None:
        own = checkpoint_tensors(self.model)
        for name, tensor in checksummed(require_complete(weights, self._weight_names), self.checksums):
            if name in own:
                own[name].copy_(tensor)
            if name in self._packed:
                self._packed[name].load(tensor)

    def sleep(self) -> None:
        for layer in self._packed.values():
            layer.packed = None  # the next sync packs them anew

    def close(self) -> None:
        """Do nothing, since the engine holds only memory."""

    @torch.inference_mode()
    def _generate_batch(self, requests: list[Request]) -> list[Completion]:
        prompts = list(dict.fromkeys(tuple(request.prompt_ids) for request in requests))
        width = max(map(len, prompts))
        cache = RowCache(len(requests), width, width + max(request.max_new_tokens for request in requests))
        logits, visible = self._prefill(prompts, cache), self._padded(prompts)[1]
        generators = [random.Random(request.seed) for request in requests]
        token_ids: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        row_of = {index: prompts.index(tuple(request.prompt_ids)) for index, request in enumerate(requests)}

        while row_of:
            drawn = _sample(
                logits,
                rows=self._tensor(list(row_of.values())),
                temperatures=self._tensor([requests[index].temperature for index in row_of]),
                uniforms=[generators[index].random() for index in row_of],
            )
            branch_of: dict[int, tuple[int, int]] = {}
            for (index, row), (token, logprob) in zip(row_of.items(), drawn, strict=True):
                token_ids[index].append(token)
                logprobs[index].append(logprob)
                if token not in self._stop_ids and len(token_ids[index]) < requests[index].max_new_tokens:
                    branch_of[index] = row, token
            branches = assign_rows(list(dict.fromkeys(branch_of.values())))
            row_of = {index: branches.index(branch) for index, branch in branch_of.items()}
            if branches:
                parents = [row for row, _ in branches]
                cache.inherit(parents)
                inputs = self._tensor([[token] for _, token in branches])
                visible = torch.cat([visible[parents], torch.ones_like(inputs)], dim=1)
                logits = self._next_logits(inputs, visible, cache)

        return [
            Completion(ids, values, finished=ids[-1] in self._stop_ids)
            for ids, values in zip(token_ids, logprobs, strict=True)
        ]

    def _prefill(self, prompts: list[Prompt], cache: RowCache) -> Tensor:
        logits, at_a_time = [], max(1, self._prefill_tokens // max(map(len, prompts)))
        for row in range(0, len(prompts), at_a_time):
            part, part_cache = prompts[row : row + at_a_time], DynamicCache()
            logits.append(self._next_logits(*self._padded(part), part_cache))
            cache.add_prompts(row, part_cache)
        return torch.cat(logits)

    def _next_logits(self, inputs: Tensor, visible: Tensor, cache: Cache) -> Tensor:
        return self.model(
            input_ids=inputs,
            attention_mask=visible,
            position_ids=(visible.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :],
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits[:, -1]

    def _padded(self, prompts: list[Prompt]) -> tuple[Tensor, Tensor]:
        """Return the ids, padded on the left, and the attention mask. Both are (prompts, width)."""
        width = max(map(len, prompts))
        return (
            self._tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts]),
            self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
        )

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, device=self._device)


def _load_whole(folder: Path, dtype: torch.dtype) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=stored_config(folder), dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:  # Transformers would draw them at random
        raise BadInput(f"model.name: the weights in {folder} lack {min(report['missing_keys'])}. Download them again.")
    return model


def _sample(logits: Tensor, rows: Tensor, temperatures: Tensor, uniforms: list[float]) -> list[tuple[int, float]]:
    """Invert each request's distribution at its own random number, so the batch affects no draw."""
    greedy = temperatures == 0
    if greedy.all():
        return [(token, 0.0) for token in logits.argmax(-1)[rows].tolist()]
    temperatures, peaks = temperatures.masked_fill(greedy, 1), logits.amax(-1)[rows].float()
    # In place, since on a CPU a new tensor of this size costs more than a pass over it.
    weights = logits.index_select(0, rows).float().sub_(peaks[:, None]).div_(temperatures[:, None]).exp_()
    cumulative = weights.cumsum_(-1)
    totals = cumulative[:, -1]
    # Scaled to stay below the total in fp32, so that no point falls past the last possible token.
    points = cumulative.new_tensor(uniforms) * (totals * (1 - 2**-23))
    # Clamped so that NaN weights reach the guard, which explains them, and not an index error.
    tokens = torch.searchsorted(cumulative, points[:, None], right=True)[:, 0].clamp(max=logits.shape[1] - 1)
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(-1)[rows], tokens)
    logprobs = (logits[rows, tokens] - peaks) / temperatures - totals.log()
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
