"""The limits of replay. Any submitter may declare fp8 and other random numbers, so every run gets the same ones."""

from dataclasses import dataclass, replace
from typing import Self

from reasoning_grpo.config.rounding import MOE_FACTOR

IMPLAUSIBLE = 1e-6  # the p-value below which a test of one run fails, and so its rate of false alarms
IMPLAUSIBLE_RESULT = 1e-4  # the same for the two tests over all of a result's runs

# How far rounding may move the mean of an outcome: absolute for the shares of correct completions, else relative.
ACCURACY_SLACK, REWARD_SLACK, LENGTH_SLACK = 0.01, 0.02, 0.02
# The target is confirmed unless the model is so far below it that it would pass one evaluation in a hundred.
LUCKY_STANDARD_ERRORS, LEAST_MARGIN = 2.33, 0.02

GRADIENT_NOISE = 0.1  # relative, on each advantage of the second replay. bfloat16 changes a gradient by less.
SECOND_REPLAYS = 3  # the most that are tried before a late step is called false, since drift can come in bursts
DRIFT = 5e-3  # the divergence between the two replays, as a share of the entropy, past which a step is undecided
LOGPROB_INFLUENCE = 0.02  # in nats: the most that a recorded log-prob changes its token's importance weight
COSINE_GAP, COSINE_FACTOR = 0.1, 3  # 1 − cosine may be that large, or so many times the two replays' own
EARLY_UPDATES = 4  # nothing has drifted before so many, so more is tested
DEEP_LAYERS = 9  # a dense model with fewer rounds less


def least_cosine(between_replays: float) -> float:
    """Return how well the passing weights must agree with a replay, given how well two replays agree."""
    return min(1 - COSINE_GAP, max(1 - COSINE_FACTOR * (1 - between_replays), between_replays / 2))


@dataclass(frozen=True)
class TokenLimits:
    logprob_gap: float = 0.2  # the mean mismatch, in nats per token
    grad_norm_error: float = 0.3  # relative
    outlier: float = 4.0  # in nats, by which one token may be off
    shortfall_share: float = 0.15  # of the tokens' negative log-probs, beyond that outlier
    count_slack: float = 0.1  # relative error of an expected count
    stray_share: float = 0.0  # of all tokens, by which a count may be off besides
    rank_slack: float = 0.01  # error of a token's expected rank, which runs from 0 to 1

    @classmethod
    def of(cls, is_moe: bool, temperature: float) -> Self:
        """Allow for routers, whose near-ties go either way, and for a low temperature, which magnifies rounding."""
        factor = (MOE_FACTOR if is_moe else 1) * max(1, 0.5 / temperature)
        return cls(**{name: limit * factor for name, limit in vars(cls()).items()})

    def before_drift(self, layers: int, entropy: float) -> Self:
        """Rounding adds up over the layers, so even fp8 moves a shallow model little. `entropy` is per token."""
        share = (layers / DEEP_LAYERS) ** 2
        if share >= 1:
            return self
        tighter = {"outlier": self.outlier * share, "shortfall_share": self.shortfall_share * share}
        return replace(self, logprob_gap=self.logprob_gap * share * entropy, **tighter)

    def with_drift(self) -> Self:
        """Allow for a drift that is too slight to leave a step undecided. It shows most in the rare tokens."""
        return replace(self, count_slack=2 * self.count_slack, stray_share=0.003, rank_slack=3 * self.rank_slack)
