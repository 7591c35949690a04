"""What the benchmark needs from a trainer. examples/plain_trainer.py is a whole one, and `doctor` checks yours.

There is one trainer on each training rank, and together they are torch.distributed's default process group. All get
the same calls in the same order, each with samples of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from reasoning_grpo.algorithm.loss import TokenTerms, token_terms
from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import LossConfig
from reasoning_grpo.models.weights import Rows, WeightStream
from reasoning_grpo.records import Sample


@dataclass(frozen=True)
class TrainerSetup:
    config: Config  # the mathematics is in `loss`, `optimizer` and `rollout.temperature`
    model_folder: Path  # it has the model's config.json, but under `bench` perhaps no weights
    device: torch.device
    dtype: torch.dtype  # of computation. Master weights and Adam's state are fp32.
    read_starting_weights: Callable[[Iterable[Rows]], None]  # fills the tensors, and dithers fp32 ones


@dataclass(frozen=True)
class MicroBatch:
    """Each tensor is on the device, and has a value for each token of the samples' completions, end to end."""

    samples: list[Sample]
    advantages: Tensor
    in_loss: Tensor  # boolean. The other tokens must add nothing to the gradient.
    engine_logprobs: Tensor
    old_logprobs: Tensor | None = None  # None in a step's first update, where they are the model's own, detached
    reference_logprobs: Tensor | None = None  # the starting model's, under a KL term

    def loss_terms(self, logprobs: Tensor, settings: LossConfig) -> TokenTerms:
        """For a trainer that computes in torch."""
        return token_terms(
            logprobs,
            old_logprobs=logprobs if self.old_logprobs is None else self.old_logprobs,
            engine_logprobs=self.engine_logprobs,
            advantages=self.advantages,
            mask=self.in_loss,
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            importance_cap=settings.importance_cap,
            kl_weight=settings.kl_weight,
            reference_logprobs=self.reference_logprobs,
        )


@dataclass(frozen=True)
class Gradient:
    norm: float  # of the whole gradient, over all ranks and before clipping
    logprobs: list[Tensor]  # for each micro-batch, as `score` gives them
    metrics: dict[str, float] = field(default_factory=dict)  # anything else that the log should hold


class Trainer(Protocol):
    """Its class is called with a `TrainerSetup`.

    It may also have `parallelism`, such as {"tensor_parallelism": 4}, for the log. The default is data parallelism.
    """

    def score(self, samples: Sequence[Sample], reference: bool = False) -> Tensor:
        """The log-prob of each completion token under softmax(logits / temperature), end to end and without gradient.

        With `reference`, which only a KL term asks for, they are the starting model's.
        """

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        """Compute and keep the gradient of: the sum of all ranks' token losses ÷ `loss_tokens`.

        Every rank has equally many micro-batches, and none is empty. No weight moves yet, since the guard comes first.
        """

    def optimizer_step(self, learning_rate: float) -> None:
        """Clip the gradient to `optimizer.clip_norm`, and apply AdamW."""

    def zero_grad(self) -> None:
        """Free the gradient, whether it was applied or not."""

    def weights(self) -> WeightStream:
        """The present master weights, whole and on every rank, under the names of a Hugging Face checkpoint.

        In the model's own order, few are held at a time. A head that is tied to the embedding may be left out.
        """

    def save(self, folder: Path) -> Iterable[Path]:
        """Write the weights and Adam's state into a folder that all ranks share. Returns this rank's files."""

    def load(self, folder: Path) -> None:
        """Go on from what `save` wrote."""
