"""Compute a model's sizes from its config alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from reasoning_grpo.models.families import Family, family_of
from reasoning_grpo.models.weights import empty_model, holds_experts


@dataclass(frozen=True)
class ModelShape:
    model: Any  # on the meta device, and shared by all callers
    config: Any
    family: Family
    parameters: dict[str, tuple[int, int]]  # by name: (first dimension, product of the other dimensions)

    def count(self, prefix: str = "") -> int:
        """Count the elements of the parameters whose names start with `prefix`."""
        return sum(rows * length for name, (rows, length) in self.parameters.items() if name.startswith(prefix))

    def expert_rows(self, name: str) -> int:
        return self.model.get_parameter(name).shape[1]

    @property
    def experts(self) -> int:
        """The number of routed experts per MoE layer, or 0 for a dense model."""
        return next((rows for name, (rows, _) in self.parameters.items() if holds_experts(name)), 0)

    @property
    def experts_in_a_layer(self) -> int:
        """The number of elements in the routed experts of one layer."""
        return sum(self.count(name) for name in self.parameters if holds_experts(name) and self.last_layer in name)

    @property
    def last_layer(self) -> str:
        """The prefix of the largest layer: dense layers come before MoE layers."""
        return f"model.layers.{self.config.num_hidden_layers - 1}."

    @property
    def head_size(self) -> int:
        config = self.config
        if self.family.has_latent_attention:
            return config.qk_head_dim
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @cached_property
    def active_weights(self) -> int:
        """The number of matrix elements in the layers that one token passes through."""
        total = 0
        for name, (rows, length) in self.parameters.items():
            if name.startswith("model.layers.") and length > 1:
                total += length * (self.config.num_experts_per_tok if holds_experts(name) else rows)
        return total

    def training_flops(self, prompt: int, completions: Sequence[int], reply_tokens: int = 0) -> int:
        """Count the matmul FLOPs of a group's gradient, from token counts: the prompt once, and no recomputation."""
        config = self.config
        inputs = [length - 1 for length in completions]  # the last token is only predicted
        seen = prompt * (prompt + 1) // 2 + sum(count * prompt + count * (count + 1) // 2 for count in inputs)
        value_size = config.v_head_dim if self.family.has_latent_attention else self.head_size
        pair = config.num_attention_heads * (self.head_size + value_size)
        head = config.hidden_size * config.vocab_size
        forward = self.active_weights * (prompt + sum(inputs)) + config.num_hidden_layers * pair * seen
        return 6 * (forward + head * (1 + sum(inputs) - reply_tokens))  # nothing predicts a reply

    def cache_per_token(self, engine_ranks: int) -> int:
        """Count the KV cache elements per token on one engine rank. Latent attention's cache is not sharded."""
        config = self.config
        if self.family.has_latent_attention:
            return config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
        return config.num_hidden_layers * 2 * max(1, config.num_key_value_heads // engine_ranks) * self.head_size

    def activations_per_token(self) -> int:
        """Count the elements per token that one layer keeps for the backward pass."""
        config = self.config
        inner = config.intermediate_size
        if experts := self.family.experts:
            shared = getattr(config, experts.shared_count_key) if experts.shared_count_key else 0
            inner = (config.num_experts_per_tok + shared) * (
                getattr(config, experts.width_key) + config.hidden_size // 2
            )
        attention = (3 * config.num_attention_heads + 4 * config.num_key_value_heads) * self.head_size
        return 8 * config.hidden_size + attention + 4 * inner


@cache
def model_shape(folder: Path) -> ModelShape:
    model = empty_model(folder)
    sizes = {name: (weight.shape[:1].numel(), weight.shape[1:].numel()) for name, weight in model.named_parameters()}
    return ModelShape(model, model.config, family_of(model.config.model_type), sizes)
