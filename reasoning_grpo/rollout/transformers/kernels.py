"""Two kernels that make the Transformers engine's one-token steps cheaper."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from reasoning_grpo.models.onednn import onednn_linear, suits_onednn

GROUPED_ATTENTION = "reasoning_grpo_grouped"


class PackedLinear(nn.Module):
    """A CPU linear layer whose weight oneDNN has laid out in advance.

    The default kernel does that at every call, which doubles the cost of a product with few rows.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.packed: Tensor | None = None
        self.load(linear.weight.detach())

    def load(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32)

    def forward(self, inputs: Tensor) -> Tensor:
        assert self.packed is not None  # it is None only while the engine sleeps
        return onednn_linear(inputs, self.packed, self.bias)


def pack_linear_layers(model: Any) -> dict[str, PackedLinear]:
    """Replace the linear layers by packed ones where oneDNN suits. Return each by the name of its weight."""
    layers: dict[str, PackedLinear] = {}
    if suits_onednn(model.device, model.dtype):
        for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
            layers[f"{name}.weight"] = layer = PackedLinear(model.get_submodule(name))
            model.set_submodule(name, layer)
    return layers


def grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Decode with the query heads of one key head as its rows, so that the cache is not copied for each."""
    rows, heads, length, size = query.shape
    if length > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, size)
    if key.is_cpu:  # where two products take half the fused kernel's time
        scores = (grouped @ key.mT).mul_(options["scaling"])
        output = (scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(-1) @ value
    else:
        output = scaled_dot_product_attention(grouped, key, value, mask, scale=options["scaling"])
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, AttentionMaskInterface()["sdpa"])
