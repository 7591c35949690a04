"""A small engine for machines without vLLM.

Requests that have the same tokens so far share one row of the batch. So a prompt runs once for
its whole group, a row splits when its answers part, and a finished answer leaves the batch.
"""

import random
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from reasoning_grpo.models.files import TRAINABLE
from reasoning_grpo.models.weights import WeightStream, checkpoint_tensors, require_complete
from reasoning_grpo.records import Completion, Request
from reasoning_grpo.rollout.decoding_kernels import GROUPED_ATTENTION, PackedLinear, pack_linear_layers
from reasoning_grpo.rollout.engine import EngineSetup

# Bounds the activations of the pass over the prompts, and the padding among them.
MAX_PREFILL_TOKENS = 4096


class TransformersEngine:
    name = "transformers"

    def __init__(self, setup: EngineSetup) -> None:
        self._device = setup.device
        self._stop_ids = set(setup.stop_ids)
        self._batch_size = setup.system.engine_sequences
        self.model = AutoModelForCausalLM.from_pretrained(setup.model_folder, dtype=setup.dtype)
        self.model.to(setup.device)
        self._weight_names = list(checkpoint_tensors(self.model))
        self._packed: dict[str, PackedLinear] = {}
        if self.model.config.model_type in TRAINABLE:  # any other model can still be evaluated, as it is
            self.model.set_attn_implementation(GROUPED_ATTENTION)
            self._packed = pack_linear_layers(self.model)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        completions: dict[int, Completion] = {}
        for batch in self._batches(requests):
            completions.update(zip(batch, self._generate_batch([requests[i] for i in batch]), strict=True))
        return [completions[index] for index in range(len(requests))]

    def load_weights(self, weights: WeightStream) -> None:
        own = checkpoint_tensors(self.model)
        packed = dict(self._packed)
        if packed and self.model.config.tie_word_embeddings:
            packed["model.embed_tokens.weight"] = packed["lm_head.weight"]
        for name, tensor in require_complete(weights, self._weight_names):
            if name in own:
                own[name].copy_(tensor)
            if name in packed:
                packed[name].load(tensor)

    def sleep(self) -> None:
        for layer in self._packed.values():
            layer.packed = None  # the next sync packs them anew

    def close(self) -> None:
        """It holds nothing but memory."""

    def _batches(self, requests: Sequence[Request]) -> list[list[int]]:
        order = sorted(range(len(requests)), key=lambda i: (len(requests[i].prompt_ids), requests[i].prompt_ids))
        batches: list[list[int]] = []
        prompts = 0
        for prompt, members in groupby(order, key=lambda i: requests[i].prompt_ids):
            prompts += 1
            for index in members:
                too_wide = prompts > 1 and prompts * len(prompt) > MAX_PREFILL_TOKENS
                if not batches or len(batches[-1]) == self._batch_size or too_wide:
                    batches.append([])
                    prompts = 1
                batches[-1].append(index)
        return batches

    @torch.inference_mode()
    def _generate_batch(self, requests: list[Request]) -> list[Completion]:
        prompts = list(dict.fromkeys(tuple(request.prompt_ids) for request in requests))
        width = max(map(len, prompts))
        inputs = self._tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
        visible = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        cache = DynamicCache(config=self.model.config)
        generators = [random.Random(request.seed) for request in requests]
        token_ids: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        row_of = {index: prompts.index(tuple(request.prompt_ids)) for index, request in enumerate(requests)}

        while row_of:
            positions = (visible.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            logits = self.model(
                input_ids=inputs,
                attention_mask=visible,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            ).logits[:, -1]
            drawn = _sample(
                logits[list(row_of.values())],
                temperatures=self._tensor([requests[index].temperature for index in row_of]),
                uniforms=[generators[index].random() for index in row_of],
            )
            branches: dict[tuple[int, int], int] = {}
            for (index, row), (token, logprob) in zip(list(row_of.items()), drawn, strict=True):
                token_ids[index].append(token)
                logprobs[index].append(logprob)
                if token in self._stop_ids or len(token_ids[index]) == requests[index].max_new_tokens:
                    del row_of[index]
                else:
                    row_of[index] = branches.setdefault((row, token), len(branches))
            if branches:
                parents = [row for row, _ in branches]
                if parents != list(range(len(inputs))):
                    cache.reorder_cache(self._tensor(parents))
                inputs = self._tensor([[token] for _, token in branches])
                visible = torch.cat([visible[parents], torch.ones_like(inputs)], dim=1)

        return [
            Completion(ids, values, finished=ids[-1] in self._stop_ids)
            for ids, values in zip(token_ids, logprobs, strict=True)
        ]

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, device=self._device)


def _sample(logits: Tensor, temperatures: Tensor, uniforms: list[float]) -> list[tuple[int, float]]:
    """Invert each row's distribution at its own random number, so the batch affects no draw."""
    greedy = temperatures[:, None] == 0
    logprobs = logits.float().div_(temperatures[:, None].masked_fill(greedy, 1)).log_softmax(-1)
    cumulative = logprobs.exp().cumsum_(-1)
    # Scaled to stay below the total in fp32, so that no point falls past the last possible token.
    points = cumulative.new_tensor(uniforms)[:, None] * (cumulative[:, -1:] * (1 - 2**-23))
    # Clamped so that NaN weights reach the guard, which explains them, and not an index error.
    tokens = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), tokens)
    return list(zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True))
