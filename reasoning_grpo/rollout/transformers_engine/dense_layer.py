"""A Llama or Qwen2 layer for the Transformers engine. It works in place, and computes a shared start once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reasoning_grpo.rollout.transformers_engine.kernels import grouped_attention


class SharedStarts:
    """Prompts have equal states for as long as they start alike, so only attention needs every copy."""

    def __init__(self, prompts: Sequence[tuple[int, ...]], device: torch.device) -> None:
        """The batch holds the prompts padded on the left."""
        width = max(map(len, prompts))
        first_place: dict[tuple[int, int], int] = {}  # by the place of the token before, and the token
        places: list[int] = []
        for prompt in prompts:
            places += [0] * (width - len(prompt))  # no token sees the padding, so any state will do
            previous = -1
            for token in prompt:
                previous = first_place.setdefault((previous, token), len(places))
                places.append(previous)
        self._distinct, self._copies = torch.tensor(places, device=device).unique(return_inverse=True)

    def once(self, states: Tensor) -> Tensor:
        return states.index_select(0, self._distinct)

    def spread(self, states: Tensor) -> Tensor:
        return states.index_select(0, self._copies)


class DenseLayer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.input_layernorm: Any = layer.input_layernorm
        self.self_attn: Any = layer.self_attn
        self.post_attention_layernorm: Any = layer.post_attention_layernorm
        self.mlp: Any = layer.mlp

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        past_key_values: Any,
        shared: SharedStarts | None = None,
        **_: Any,
    ) -> Tensor:
        attention, mlp, shape = self.self_attn, self.mlp, hidden.shape
        once, spread = (shared.once, shared.spread) if shared else (_unchanged, _unchanged)
        hidden = once(hidden.flatten(0, 1))

        inputs = _normalised(hidden, self.input_layernorm)
        heads = spread(torch.cat([attention.q_proj(inputs), attention.k_proj(inputs), attention.v_proj(inputs)], 1))
        heads = heads.view(*shape[:2], -1, attention.head_dim).transpose(1, 2)
        key_heads = attention.config.num_key_value_heads
        _rotate(heads[:, :-key_heads], *position_embeddings)
        query, key, value = heads.tensor_split([-2 * key_heads, -key_heads], dim=1)
        key, value = past_key_values.update(key, value, attention.layer_idx)
        seen = grouped_attention(attention, query, key, value, attention_mask, scaling=attention.scaling)[0]
        hidden = attention.o_proj(once(seen.flatten(2).flatten(0, 1))).add_(hidden)

        inputs = _normalised(hidden, self.post_attention_layernorm)
        inner = mlp.act_fn(mlp.gate_proj(inputs)).mul_(mlp.up_proj(inputs))
        return spread(mlp.down_proj(inner).add_(hidden)).view(shape)


def use_dense_layers(model: Any) -> bool:
    """Swap them in, if they apply. In lower precision they would round differently from the trainer's."""
    applies = model.config.model_type in ("llama", "qwen2") and model.dtype == torch.float32
    if applies:
        model.model.layers = nn.ModuleList(map(DenseLayer, model.model.layers))
    return applies


def _unchanged(states: Tensor) -> Tensor:
    return states


def _normalised(states: Tensor, norm: Any) -> Tensor:
    squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
    return (states * squares.div_(states.shape[-1]).add_(norm.variance_epsilon).rsqrt_()).mul_(norm.weight)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    (first, second), half = heads.chunk(2, -1), heads.shape[-1] // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    turned = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(turned)
