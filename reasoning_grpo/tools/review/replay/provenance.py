"""Compare the direction in which two sets of weights have moved from the initial checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.models.weight_files import open_weights
from reasoning_grpo.models.weights import WeightStream

VALUES = 2**22  # about the most that are compared
Excerpt = dict[str, Tensor]


class Directions:
    """Keeps the same random share of each tensor, so that rank 0 can hold a model of any size several times."""

    def __init__(self, initial: WeightStream, passing_weights: Path, parameters: int, seed: int) -> None:
        self._stride, self._seed = -(-parameters // VALUES), seed
        self._initial = self.excerpt(initial)
        with open_weights(passing_weights) as file_of:
            self.passing = self.excerpt((name, file.get_tensor(name)) for name, file in file_of.items())

    def excerpt(self, weights: WeightStream) -> Excerpt:
        return {
            name: tensor.flatten()[derive_seed(self._seed, name) % self._stride :: self._stride].to("cpu", copy=True)
            for name, tensor in weights
        }

    def cosine(self, first: Excerpt, second: Excerpt) -> float:
        """Return 1 for the same change, and about 0 for unrelated ones or for another model."""
        names = self._initial.keys() & self.passing.keys()
        if not names or any(self.passing[name].shape != self._initial[name].shape for name in names):
            return 0.0
        first_change, second_change = (
            torch.cat([self._change(name, weights[name]) for name in sorted(names)]) for weights in (first, second)
        )
        if torch.equal(first_change, second_change):  # also if neither has moved
            return 1.0
        return torch.cosine_similarity(first_change, second_change, dim=0, eps=1e-30).nan_to_num(0).item()

    def _change(self, name: str, values: Tensor) -> Tensor:
        """Round as the passing weights are stored, since in bfloat16 the rounding can be larger than the change."""
        dtype = torch.bfloat16 if self.passing[name].dtype == torch.bfloat16 else torch.float32
        return values.to(dtype).double() - self._initial[name].to(dtype).double()
