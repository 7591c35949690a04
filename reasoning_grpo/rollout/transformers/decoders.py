"""Run a Transformers model over the paged cache: through its own forward pass, or through a leaner one."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention
from transformers import Cache, DynamicLayer

from reasoning_grpo.models.onednn import onednn_linear, suits_onednn
from reasoning_grpo.rollout.transformers.paged_cache import PagedCache

# Not cuDNN's, which would build a plan for every new shape.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# (layer number, query, keys, values) → output. Each tensor is (tokens, heads, size).
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class PlainDecoder:
    """For any model. Its own attention gets padded copies of the cache, which is slower."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.linears: dict[str, FusedLinear] = {}  # by the names of the weights that they have taken over

    def prefill(self, prompts: list[list[int]], cache: PagedCache) -> Tensor:
        """Give each prompt a new row of the cache. Return their next logits: (prompts, vocabulary)."""
        logits = []
        for length, alike in groupby(prompts, len):
            inputs = np.array(list(alike))
            cache.add_rows(np.full(len(inputs), length))
            logits.append(self._forward(cache.upload(inputs), cache, past_tokens=0))
        return torch.cat(logits)

    def decode(self, inputs: Tensor, cache: PagedCache) -> Tensor:
        """Run one token for each row of the cache: (rows,) → (rows, vocabulary)."""
        mask = cache.padding_mask()
        positions = cache.new_positions[:, None]
        return self._forward(inputs[:, None], cache, mask.shape[1] - 1, attention_mask=mask, position_ids=positions)

    def fill(self, inputs: Tensor, cache: PagedCache) -> None:
        """Cache the keys of further tokens, (rows, tokens), in rows that have some already."""
        mask, positions = cache.padding_mask(), cache.new_positions.view_as(inputs)
        self._forward(inputs, cache, mask.shape[1] - inputs.shape[1], attention_mask=mask, position_ids=positions)

    @sdpa_kernel(ATTENTION_KERNELS)
    def _forward(self, inputs: Tensor, cache: PagedCache, past_tokens: int, **options: Any) -> Tensor:
        layers = range(self._model.config.get_text_config().num_hidden_layers)
        past = Cache(layers=[_PaddedLayer(cache, number, past_tokens) for number in layers])
        output = self._model(input_ids=inputs, past_key_values=past, use_cache=True, logits_to_keep=1, **options)
        return output.logits[:, -1]


class _PaddedLayer(DynamicLayer):
    def __init__(self, cache: PagedCache, number: int, past_tokens: int) -> None:
        super().__init__()
        self._cache, self._number, self._past_tokens = cache, number, past_tokens

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        self._cache.write(self._number, *(states.transpose(1, 2).flatten(0, 1) for states in (keys, values)))
        return self._cache.read_padded(self._number) if self._past_tokens else [keys, values]

    def get_seq_length(self) -> int:
        return self._past_tokens


class FusedDecoder(PlainDecoder):
    """For layers like Llama's. With few rows a pass costs what its operations cost to launch, so this has few."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layers = []
        for number, layer in enumerate(model.model.layers):
            attention, mlp = f"model.layers.{number}.self_attn", f"model.layers.{number}.mlp"
            fused = {"qkv": self._fuse(*(f"{attention}.{part}_proj" for part in "qkv"))}
            fused["output"] = self._fuse(f"{attention}.o_proj")
            if hasattr(layer.mlp, "gate_proj"):  # an MoE layer stays as it is
                fused["gate_up"] = self._fuse(f"{mlp}.gate_proj", f"{mlp}.up_proj")
                fused["down"] = self._fuse(f"{mlp}.down_proj")
            self._layers.append((layer, fused))
        self._head = self._fuse("model.embed_tokens" if model.config.tie_word_embeddings else "lm_head")
        attention = model.model.layers[0].self_attn
        self._size, self._scale = attention.head_dim, attention.scaling
        self._heads = [model.config.num_attention_heads, model.config.num_key_value_heads]
        self._norms_heads = hasattr(attention, "q_norm")
        self._cos, self._sin = self._rotary_table(1)

    @sdpa_kernel(ATTENTION_KERNELS)
    def prefill(self, prompts: list[list[int]], cache: PagedCache) -> Tensor:
        """The prompts lie end to end. Those of one length attend in one call."""
        if len(self._cos) < cache.max_tokens:
            self._cos, self._sin = self._rotary_table(cache.max_tokens)
        lengths = np.array(list(map(len, prompts)))
        cache.add_rows(lengths)
        runs = [(len(list(alike)), length) for length, alike in groupby(lengths.tolist())]

        def attend(layer: int, *states: Tensor) -> Tensor:
            cache.write(layer, *states[1:])
            outputs, sizes = [], [count * length for count, length in runs]
            for run, *of_run in zip(runs, *(part.split(sizes) for part in states), strict=True):
                query, keys, values = (part.unflatten(0, run).transpose(1, 2) for part in of_run)
                output = scaled_dot_product_attention(
                    query, keys, values, is_causal=True, scale=self._scale, enable_gqa=True
                )
                outputs.append(output.transpose(1, 2).flatten(0, 1))
            return torch.cat(outputs)

        hidden = self._hidden(cache.upload(np.concatenate(prompts)), cache.new_positions, attend)
        return self._logits(hidden[cache.upload(lengths.cumsum() - 1)])

    def decode(self, inputs: Tensor, cache: PagedCache) -> Tensor:
        return self._logits(self._hidden(inputs, cache.new_positions, partial(cache.attend, scale=self._scale)))

    @sdpa_kernel(ATTENTION_KERNELS)
    def fill(self, inputs: Tensor, cache: PagedCache) -> None:
        is_real, count = cache.padding_mask(), inputs.shape[1]
        is_earlier = is_real.new_ones(count, is_real.shape[1]).tril(is_real.shape[1] - count)
        mask = is_real[:, None, None] & is_earlier

        def attend(layer: int, query: Tensor, *states: Tensor) -> Tensor:
            cache.write(layer, *states)
            query, (keys, values) = query.unflatten(0, inputs.shape).transpose(1, 2), cache.read_padded(layer)
            output = scaled_dot_product_attention(query, keys, values, mask, scale=self._scale, enable_gqa=True)
            return output.transpose(1, 2).flatten(0, 1).contiguous()

        self._hidden(inputs.flatten(), cache.new_positions, attend)

    def _hidden(self, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the layers: (tokens,) twice → (tokens, width)."""
        body, (heads, key_heads), size = self._model.model, self._heads, self._size
        hidden = body.embed_tokens(inputs)
        cos, sin = self._cos.index_select(0, positions), self._sin.index_select(0, positions)
        for number, (layer, fused) in enumerate(self._layers):
            projected = fused["qkv"](_norm(layer.input_layernorm, hidden)).view(len(inputs), -1, size)
            rotated, values = projected.split_with_sizes([heads + key_heads, key_heads], 1)
            if self._norms_heads:
                query, keys = rotated.split_with_sizes(self._heads, 1)
                rotated = torch.cat([_norm(layer.self_attn.q_norm, query), _norm(layer.self_attn.k_norm, keys)], 1)
            query, keys = (rotated * cos).addcmul_(rotated.roll(size // 2, -1), sin).split_with_sizes(self._heads, 1)
            hidden += fused["output"](attend(number, query, keys, values).view(len(inputs), -1))

            normed = _norm(layer.post_attention_layernorm, hidden)
            if "gate_up" in fused:
                gate, up = fused["gate_up"](normed).chunk(2, -1)
                hidden += fused["down"](layer.mlp.act_fn.forward(gate).mul_(up))
            else:
                hidden += layer.mlp(normed[None])[0]
        return hidden

    def _rotary_table(self, length: int) -> tuple[Tensor, Tensor]:
        """Return cosines and sines, each (length, 1, size). The sines have the signs of the rotation's two halves."""
        body, device = self._model.model, self._model.device
        cos, sin = body.rotary_emb(body.norm.weight, torch.arange(length, device=device)[:, None])
        sin[..., : self._size // 2].neg_()
        return cos, sin

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._head(_norm(self._model.model.norm, hidden))

    def _fuse(self, *names: str) -> "FusedLinear":
        modules = [self._model.get_submodule(name) for name in names]
        parameters = {
            f"{name}.{kind}": tensor.detach()
            for name, module in zip(names, modules, strict=True)
            for kind, tensor in module.named_parameters()
        }
        fused = FusedLinear(parameters)
        self.linears |= dict.fromkeys(parameters, fused)
        for module in modules:
            if isinstance(module, torch.nn.Linear):  # a tied embedding is still needed
                del module.weight, module.bias
        return fused


class FusedLinear:
    """Linear layers with one input, as one product."""

    # oneDNN costs more to call, but the default kernel lays a weight out anew each time.
    MIN_PACKED_VALUES = 2**17

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._names, self._arrived = list(parameters), dict[str, Tensor]()
        like = next(iter(parameters.values()))
        self._device, self._dtype = like.device, like.dtype
        self._product: Callable[[Tensor], Tensor] | None = None
        for name, tensor in parameters.items():
            self.load(name, tensor)

    def __call__(self, inputs: Tensor) -> Tensor:
        assert self._product, "the engine is asleep"
        return self._product(inputs)

    def load(self, name: str, tensor: Tensor) -> None:
        self._arrived[name] = tensor.to(self._device, self._dtype)
        if len(self._arrived) < len(self._names):
            return
        weight = torch.cat([self._arrived.pop(name) for name in self._names if name.endswith("weight")])
        bias = (
            torch.cat([self._arrived.pop(name) for name in self._names if name in self._arrived])
            if self._arrived
            else None
        )
        if suits_onednn(self._device, self._dtype) and weight.numel() >= self.MIN_PACKED_VALUES:
            self._product = partial(
                onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, 32), bias=bias
            )
        else:
            self._product = partial(linear, weight=weight, bias=bias)

    def free(self) -> None:
        self._product = None


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)
