"""What rounding may explain, in each precision, for the guard and for `doctor`."""

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rounding:
    guard_gap: float  # mean trainer–engine log-prob mismatch, in nats per token, past which a run stops
    gradient: float  # between gradients at the same weights, as a share of their norm
    grad_norm: float  # the same once both sides have made updates of their own
    near_tie: float  # nats by which a greedy token may trail the best

    def widened(self, is_moe: bool, precisions: Collection[str]) -> "Rounding":
        """Allow for the larger mean mismatch of an MoE model, and of parts that are computed in 8 bits or fewer."""
        factor = 1.0
        if is_moe and set(precisions) != {"fp32"}:
            factor *= MOE_FACTOR
        if set(precisions) - UNQUANTIZED:
            factor *= QUANTIZED_FACTOR
        return replace(self, guard_gap=self.guard_gap * factor)


# Published means in bfloat16 are about 0.01 for a dense model, and up to 0.13 for a large MoE model, where rounding
# sends some tokens to other experts.
MOE_FACTOR, QUANTIZED_FACTOR = 2.5, 2.0
UNQUANTIZED = {"fp32", "bfloat16", "fp16"}

ROUNDING = {
    "fp32": Rounding(
        guard_gap=1e-3,
        gradient=1e-4,
        grad_norm=3e-3,
        near_tie=0.01,
    ),
    "bfloat16": Rounding(
        guard_gap=0.1,
        gradient=0.15,  # a token near a tie goes to another expert, which moves a small model's a lot
        grad_norm=0.3,
        near_tie=1.0,
    ),
}


def lowest_rounding(precisions: Collection[str]) -> str:
    """Name the limits for a computation whose parts have these precisions."""
    return "fp32" if all(precision == "fp32" for precision in precisions) else "bfloat16"
