"""Notice when rounding may have put a token on the other side of a bound of the loss, in the run or in the replay."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from reasoning_grpo.training.learner import Learner
from reasoning_grpo.training.protocol import Gradient, MicroBatch, all_reduce_sums


class WatchingLearner(Learner):
    """A clip or a mask switches a token's whole gradient on or off, so one such token makes the drift jump."""

    noise = 0.0  # in a token's log-prob, in nats
    near_ties: list[int]  # for each update that had one, its number of tokens

    def forward_backward(self, batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        gradient = super().forward_backward(batches, loss_tokens)
        flips = [{"flips": self._flips(*scored)} for scored in zip(batches, gradient.logprobs, strict=True)]
        if all_reduce_sums(flips)["flips"] or (loss_tokens and self._shape.experts):  # a router's ties stay unseen
            self.near_ties.append(loss_tokens)
        return gradient

    def _flips(self, batch: MicroBatch, logprobs: Tensor) -> Tensor:
        old_logprobs, error = logprobs if batch.old_logprobs is None else batch.old_logprobs, 2 * self.noise
        low, high = (
            replace(batch, old_logprobs=old_logprobs + shift).loss_terms(logprobs, self._config.loss)
            for shift in (-error, error)
        )
        return ((low.clipped != high.clipped) | (low.importance_masked != high.importance_masked)).sum().float()
