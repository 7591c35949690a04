"""Add noise of under half a bfloat16 ULP to the fp32 master weights, so that small updates are not rounded away.

Published weights are exact in bfloat16, so a weight's updates would not show until they add up to half a ULP. With
the noise, each update shows on average. The bfloat16 model before the first update is unchanged.
"""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.models.weights import Rows

REACH = 2**15 - 1  # in fp32 ULPs. One more would be a tie, which may round to the neighbour.
VALUES_AT_A_TIME = 2**22
MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)  # odd, so no two elements collide


def read_dithered(
    read: Callable[[Iterable[Rows]], None], seed: int, untrained: Collection[str], wanted: Iterable[Rows]
) -> None:
    parts = list(wanted)
    read(parts)
    for part in parts:
        if part.view.dtype == torch.float32 and part.view.numel() and part.name not in untrained:
            dither(part, seed)


@torch.no_grad()
def dither(rows: Rows, seed: int) -> None:
    """Add noise that follows from the seed and each element's place in the checkpoint, whichever rank holds it."""
    key, row_length = derive_seed(seed, "dither", rows.name), rows.view[0].numel()
    first = rows.first_row * row_length
    for chunk in rows.view.split(max(1, VALUES_AT_A_TIME // row_length)):
        places = torch.arange(first, first + chunk.numel(), device=chunk.device).view(chunk.shape)
        offsets = _scrambled(places ^ key) % (2 * REACH + 1) - REACH
        # A weight that is stored more finely needs no noise, and the ULP of zero is negligible.
        on_the_grid = (chunk == chunk.bfloat16()) & (chunk != 0)
        chunk.view(torch.int32).add_((offsets * on_the_grid).int())
        first += chunk.numel()


def _scrambled(values: Tensor) -> Tensor:
    """Hash each value with integer arithmetic, which every device computes alike."""
    for multiplier in MULTIPLIERS:
        values = values * multiplier
        values ^= (values >> 32) & 0xFFFFFFFF
    return values
