"""Computes once what several prompts start with in common."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


class SharedStarts:
    """Prompts have equal states for as long as they start alike, so only attention needs every copy."""

    def __init__(self, prompts: Sequence[tuple[int, ...]], device: torch.device) -> None:
        """The batch holds the prompts padded on the left."""
        self._rows, width = len(prompts), max(map(len, prompts))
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

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """The parts of a layer that take each token alone then get each distinct one once."""
        with ExitStack() as hooks:
            for layer in model.model.layers:
                projections = [part for name, part in layer.self_attn.named_children() if name.endswith("_proj")]
                for part in (*projections, layer.mlp):
                    hooks.enter_context(
                        part.register_forward_pre_hook(lambda _, inputs: self.once(inputs[0].flatten(0, 1))[None])
                    )
                    hooks.enter_context(
                        part.register_forward_hook(
                            lambda _, __, result: self.spread(result[0]).unflatten(0, (self._rows, -1))
                        )
                    )
            yield
