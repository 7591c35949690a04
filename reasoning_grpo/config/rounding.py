"""What rounding may explain, in each precision. docs/reviewing.md explains the limits."""

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rounding:
    guard_gap: float  # mean trainer–engine log-prob mismatch, in nats per token, past which a run stops
    step_gap: float  # the same over all of a step's completions, which `replay` holds to
    answer_gap: float  # the same within one completion
    gradient: float  # between gradients at the same weights, as a share of their norm
    grad_norm: float  # the same once both sides have made updates of their own
    near_tie: float  # nats by which a greedy token may trail the best
    seeded_draw: float  # the same for a sampled token, with its seed's noise
    cdf_draw: float  # before rules version 4: the distance of a token's random number from its share of [0, 1]
    drift_growth: float  # the factor by which a replay's drift may grow in one step. More is a sudden departure.
    count_slack: float  # relative error of an expected count
    lean_slack: float  # error of a token's expected rank, which runs from 0 to 1

    def widened(self, is_moe: bool, precisions: Collection[str]) -> "Rounding":
        """Allow for the larger mean mismatch of an MoE model, and of parts that are computed in 8 bits or fewer."""
        factor = 1.0
        if is_moe and set(precisions) != {"fp32"}:
            factor *= MOE_FACTOR
        if set(precisions) - UNQUANTIZED:
            factor *= QUANTIZED_FACTOR
        return replace(self, guard_gap=self.guard_gap * factor, step_gap=self.step_gap * factor)


# Published means in bfloat16 are about 0.01 for a dense model, and up to 0.13 for a large MoE model, where rounding
# sends some tokens to other experts.
MOE_FACTOR, QUANTIZED_FACTOR = 2.5, 2.0
UNQUANTIZED = {"fp32", "bfloat16", "fp16"}

ROUNDING = {
    "fp32": Rounding(
        guard_gap=1e-3,
        step_gap=3e-4,
        answer_gap=3e-3,
        gradient=1e-4,
        grad_norm=3e-3,
        near_tie=0.01,
        seeded_draw=0.01,
        cdf_draw=3e-3,
        drift_growth=30,
        count_slack=0.01,
        lean_slack=0.001,
    ),
    "bfloat16": Rounding(
        guard_gap=0.1,
        step_gap=0.1,
        answer_gap=1.0,
        gradient=0.15,  # a token near a tie goes to another expert, which moves a small model's a lot
        grad_norm=0.3,
        near_tie=1.0,
        seeded_draw=0.4,
        cdf_draw=0.5,
        drift_growth=8,  # each step's own rounding hides the early, fastest growth
        count_slack=0.1,
        lean_slack=0.01,
    ),
}


def lowest_rounding(precisions: Collection[str]) -> str:
    """Name the limits for a computation whose parts have these precisions."""
    return "fp32" if all(precision == "fp32" for precision in precisions) else "bfloat16"
