"""A model's sizes, from its config alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from reasoning_grpo.models.families import Family, family_of
from reasoning_grpo.models.weights import empty_model, holds_experts


@dataclass(frozen=True)
class ModelShape:
    model: Any  # on the meta device, and shared by all who ask
    config: Any
    family: Family
    parameters: dict[str, tuple[int, int]]  # the first dimension of each, and the values under one of its entries

    def count(self, prefix: str = "") -> int:
        """Values in the parameters whose names start so."""
        return sum(rows * length for name, (rows, length) in self.parameters.items() if name.startswith(prefix))

    def expert_rows(self, name: str) -> int:
        return self.model.get_parameter(name).shape[1]

    @property
    def experts(self) -> int:
        """In a layer that has any."""
        return next((rows for name, (rows, _) in self.parameters.items() if holds_experts(name)), 0)

    @property
    def experts_in_a_layer(self) -> int:
        """Their values."""
        return sum(self.count(name) for name in self.parameters if holds_experts(name) and self.last_layer in name)

    @property
    def last_layer(self) -> str:
        """The prefix of the largest layer: dense ones come before those with experts."""
        return f"model.layers.{self.config.num_hidden_layers - 1}."

    @property
    def head_size(self) -> int:
        config = self.config
        if self.family.has_latent_attention:
            return config.qk_head_dim
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @cached_property
    def active_weights(self) -> int:
        """Those of the layers' matrices that one token passes through."""
        total = 0
        for name, (rows, length) in self.parameters.items():
            if name.startswith("model.layers.") and length > 1:
                total += length * (self.config.num_experts_per_tok if holds_experts(name) else rows)
        return total

    def training_flops(self, prompt: int, answers: Sequence[int]) -> int:
        """The matrix products that a group's gradient needs: its prompt once, and no padding or recomputation."""
        config = self.config
        inputs = [length - 1 for length in answers]  # the last token is only predicted
        seen = prompt * (prompt + 1) // 2 + sum(count * prompt + count * (count + 1) // 2 for count in inputs)
        value_size = config.v_head_dim if self.family.has_latent_attention else self.head_size
        pair = config.num_attention_heads * (self.head_size + value_size)
        head = config.hidden_size * config.vocab_size
        forward = self.active_weights * (prompt + sum(inputs)) + config.num_hidden_layers * pair * seen
        return 6 * (forward + head * (1 + sum(inputs)))

    def cache_per_token(self, engine_ranks: int) -> int:
        """Values that one of an engine's ranks keeps for a token. Latent attention's are not divided."""
        config = self.config
        if self.family.has_latent_attention:
            return config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
        return config.num_hidden_layers * 2 * max(1, config.num_key_value_heads // engine_ranks) * self.head_size

    def activations_per_token(self) -> int:
        """Values that one layer keeps for the backward pass."""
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
    sizes = {name: (one.shape[:1].numel(), one.shape[1:].numel()) for name, one in model.named_parameters()}
    return ModelShape(model, model.config, family_of(model.config.model_type), sizes)
