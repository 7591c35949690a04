"""Give vLLM each MoE layer's experts as three stacked tensors.

Its reload spends about 0.3 ms in Python on a tensor of any size, and Qwen3-30B-A3B has 18,432 expert matrices.
`load_weights` would split a stacked tensor again, so these go straight to the parameters' own loaders.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.models.weights import WeightStream, expert_matrices

# vLLM's stacked parameters. Each has Transformers' name, and vLLM's names for the matrices in it.
STACKED = {"w13_weight": ("gate_up_proj", ["w1", "w3"]), "w2_weight": ("down_proj", ["w2"])}


@dataclass(frozen=True)
class ExpertLayer:
    path: str
    module: Any
    experts: range  # this rank's

    def names(self, parameter: str) -> list[list[str]]:
        """Return the checkpoint names of each expert's matrices in one of the stacked parameters."""
        stacked = f"{self.path.partition('.experts')[0]}.experts.{STACKED[parameter][0]}"
        return [expert_matrices(stacked, expert) for expert in self.experts]

    def load(self, parameter: str, shard_id: str, matrices: list[Tensor]) -> None:
        held = getattr(self.module, parameter)  # only now, since a reload replaces the parameters
        held.weight_loader(held, torch.stack(matrices), parameter, shard_id=shard_id, expert_id=self.experts.start)


def expert_layers(model: Any, layout: EngineLayout, rank: int) -> list[ExpertLayer]:
    return [
        ExpertLayer(path, module, layout.own_experts(rank, module.global_num_experts))
        for path, module in model.named_modules()
        if STACKED.keys() <= dict(module.named_parameters(recurse=False)).keys()
    ]


def loading_experts(weights: WeightStream, layers: Sequence[ExpertLayer]) -> Iterator[tuple[str, Tensor]]:
    """Load the experts, and pass the other tensors on. vLLM's reload must be what reads this stream."""
    stacks = {}  # by the name of any matrix in them
    for layer in layers:
        if len(layer.module.w2_weight) != len(layer.experts):  # some kernels keep the shared expert there too
            continue
        for parameter, (_, shard_ids) in STACKED.items():
            for shard_id, names in zip(shard_ids, zip(*layer.names(parameter), strict=True), strict=True):
                stacks.update(dict.fromkeys(names, (layer, parameter, shard_id, names, dict[str, Tensor]())))

    for name, tensor in weights:
        if name not in stacks:
            yield name, tensor
            continue
        layer, parameter, shard_id, names, arrived = stacks[name]
        arrived[name] = tensor
        if len(arrived) == len(names):
            layer.load(parameter, shard_id, [arrived.pop(matrix) for matrix in names])
