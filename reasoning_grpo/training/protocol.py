"""The protocol of a trainer. examples/plain_trainer.py implements it, and `doctor` checks any trainer.

There is one trainer on each training rank, and together they are torch.distributed's default process group. All get
the same calls in the same order, each with its own samples. A tensor of shape (tokens,) has one value per completion
token, through the samples end to end.

An episode arrives as one sample per turn, whose prompt is everything before that turn. So a trainer needs to know
nothing of episodes, as long as it takes what belongs to one completion from `MicroBatch.lengths`.
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.algorithm.loss import CustomObjective, LossInputs, LossSettings, LossSums, grpo_loss
from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import LossConfig
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.models.weights import Rows, WeightStream
from reasoning_grpo.records import Sample

# The keys that change a trainer's mathematics, and that it could overlook. The learner applies loss.mask_truncated.
KL_KEYS = ("loss.kl_cap", "loss.kl_gradient")  # these have no effect without a KL term
VARIANT_KEYS = ("loss.objective", "loss.aggregation", "loss.importance_mask", *KL_KEYS, "optimizer.freeze_routers")


@dataclass(frozen=True)
class TrainerSetup:
    # The mathematics is in `loss`, `optimizer` and `rollout.temperature`. In `system.trainer_options`, each `env:NAME`
    # has been replaced by that variable's text.
    config: Config
    model_folder: Path  # it has the model's config.json, but under `bench` perhaps no weights
    device: torch.device
    dtype: torch.dtype  # of computation. Master weights and Adam's state are fp32.
    # Fills the tensors from the initial checkpoint. To fp32 ones it adds the seeded noise of optimizer.dither.
    read_starting_weights: Callable[[Iterable[Rows]], None]
    layout: Layout = Layout(1)  # noqa: RUF009 - it is frozen. It says how a `ShardedTrainer` divides the weights.


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass. Each tensor is (tokens,), and on the device."""

    samples: list[Sample]
    advantages: Tensor
    in_loss: Tensor  # boolean. The other tokens must add nothing to the gradient.
    engine_logprobs: Tensor
    old_logprobs: Tensor | None = None  # None in a step's first update, where they are the policy's own, detached
    reference_logprobs: Tensor | None = None  # the reference policy's, under a KL term
    # What loss.aggregation may divide by: the completions in the whole update's loss, and rollout.max_new_tokens.
    loss_samples: int = 1
    max_new_tokens: int = 1
    episode_lengths: list[int] | None = None  # each episode's sampled tokens, where `samples` are their turns

    @property
    def lengths(self) -> list[int]:
        """The tokens of each completion. All turns of an episode count as one."""
        return self.episode_lengths or [len(sample.completion.token_ids) for sample in self.samples]

    def loss(self, logprobs: Tensor, settings: LossConfig, loss_tokens: int) -> tuple[Tensor, LossSums]:
        """Return this micro-batch's share of the loss, to call `backward` on, and its sums for `loss_metrics`."""
        inputs = LossInputs(
            old_logprobs=logprobs if self.old_logprobs is None else self.old_logprobs,
            engine_logprobs=self.engine_logprobs,
            reference_logprobs=self.reference_logprobs,
            advantages=self.advantages,
            mask=self.in_loss,
            lengths=self.lengths,
            total_tokens=loss_tokens,
            total_completions=self.loss_samples,
            max_new_tokens=self.max_new_tokens,
        )
        return grpo_loss(logprobs, inputs, _loss_settings(settings))


def _loss_settings(config: LossConfig) -> LossSettings:
    settings = LossSettings(**{key.name: getattr(config, key.name) for key in fields(LossSettings)})
    return replace(settings, objective=custom_objective(config)) if config.has_custom_objective else settings


def custom_objective(settings: LossConfig) -> CustomObjective:
    """Import the function that loss.objective names. Its last argument is the config's `loss` section."""
    function = pkgutil.resolve_name(settings.objective)
    return lambda *of_completion: function(*of_completion, settings)


def token_metrics(settings: LossConfig) -> dict[str, str]:
    """Name the metrics that are means over the tokens under these settings, each with its sum of `grpo_loss`."""
    metrics = {"clip_fraction": "clipped", "sampling_kl": "sampling_kl"}
    if settings.kl_weight:
        metrics["kl"] = "kl"
    if settings.kl_weight and settings.kl_cap:
        metrics["kl_cap_fraction"] = "kl_capped"
    if settings.importance_mask:
        metrics["importance_mask_fraction"] = "importance_masked"
    return metrics


def loss_metrics(sums: Sequence[LossSums], settings: LossConfig, loss_tokens: int) -> dict[str, float]:
    """Turn the sums of this rank's micro-batches into means over all ranks' tokens. Every trainer must call it."""
    totals = all_reduce_sums(sums)
    computed = max(totals["tokens"], 1)  # `loss_tokens` also counts the skipped samples, whose advantage is 0
    means = {name: totals[term] / computed for name, term in token_metrics(settings).items()}
    return {"loss": totals["loss"] / loss_tokens} | means


def all_reduce_sums(sums: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Add up scalars by name, over micro-batches and ranks, with one wait for the device."""
    table = torch.stack([torch.stack(list(of_batch.values())) for of_batch in sums]).sum(0)
    dist.all_reduce(table)
    return dict(zip(sums[0], table.tolist(), strict=True))


@dataclass(frozen=True)
class Gradient:
    norm: float  # of the whole gradient, over all ranks and before clipping
    logprobs: list[Tensor]  # for each micro-batch, as `score` gives them
    # What the log should hold, for the whole update on all ranks. Give the loss that was differentiated as "loss".
    # Any metric of `loss_metrics` that is left out is computed from `logprobs`, by the benchmark's own loss.
    metrics: dict[str, float] = field(default_factory=dict)


class Trainer(Protocol):
    """Its class is called with a `TrainerSetup`. The three protocols after this one are optional.

    A class lists the keys of `VARIANT_KEYS` that it implements in the attribute `supported_keys`. A run that changes
    any other of them is refused. A subclass that replaces `forward_backward` must list them again.
    """

    def score(self, samples: Sequence[Sample], reference: bool = False) -> Tensor:
        """Return each completion token's log-prob under softmax(logits / temperature): (tokens,), without gradient.

        With `reference`, which only a KL term asks for, use the reference policy, which is the initial checkpoint.
        """

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        """Compute and keep the gradient of: the sum of all ranks' token losses ÷ `loss_tokens`.

        `loss_tokens` counts the completion tokens in the update's loss, on all ranks. That includes samples that are
        not sent, because an advantage of 0 gives no gradient. Under another `loss.aggregation`, the denominator is in
        the micro-batches.

        Every rank has equally many micro-batches, and none is empty. No weight moves yet, since the guard comes first.
        """

    def optimizer_step(self, learning_rate: float) -> None:
        """Clip the gradient to `optimizer.clip_norm`, and apply AdamW."""

    def zero_grad(self) -> None:
        """Free the gradient, whether it was applied or not."""

    def weights(self) -> WeightStream:
        """Yield the master weights, whole and on every rank, under the names of a Hugging Face checkpoint.

        Yield them in the model's order, so that few are held at a time. A head that is tied to the embedding may be
        left out.
        """

    def save(self, folder: Path) -> Iterable[Path]:
        """Write the weights and Adam's state into a folder that all ranks share. Return this rank's files."""

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""


@runtime_checkable
class ShardedTrainer(Protocol):
    """With this, the weight sync takes shards in the place of `weights`, and no trainer gathers a whole expert."""

    def sharded_weights(self) -> Mapping[str, Tensor]:
        """Return this rank's shard of each master weight, as a plain tensor or a DTensor.

        Names and whole shapes are those of `models.weights.stored_tensors`: a Transformers model's state dict, with
        each layer's experts stacked as (experts, rows, columns). Of each parameter, this rank holds the rows
        `setup.layout.local_rows(rank, rows)`, which is how FSDP2 shards by default. Under system.expert_ranks, it holds
        `setup.layout.local_expert_rows(rank, experts, rows)` of stacked experts. Buffers are whole on every rank.
        """


# (logits, rows, targets) → (targets, ...). The logits are fp32, (positions, vocabulary), and may be overwritten.
# `rows` and `targets` are (targets,): each token's row among the logits, and its id.
LogitsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


@runtime_checkable
class LogitsTrainer(Protocol):
    """With this, `replay` tests the sampling on the trainer's own logits, and needs no second copy of the model."""

    def map_logits(self, samples: Sequence[Sample], function: LogitsFunction) -> Tensor:
        """Apply the function to the logits that predict the completion tokens, in any chunks. Return (tokens, ...)."""


@runtime_checkable
class ParallelTrainer(Protocol):
    parallelism: dict[str, int]  # for the log, such as {"tensor_parallelism": 4}. The default is data parallelism.
