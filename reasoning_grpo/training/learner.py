"""The learner: the benchmark's side of an update, around any trainer.

It sends each training rank its micro-batches, has the trainer compute the gradient, applies the guard, and only then
lets the optimizer step. The loss itself is in algorithm/loss.py, and the trainer calls it through `MicroBatch.loss`.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.algorithm.loss import token_advantages
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.shards import ShardedWeights
from reasoning_grpo.models.shape import ModelShape
from reasoning_grpo.records import Group, Sample, turns_of
from reasoning_grpo.training.batching import (
    DUMMY_SAMPLE,
    is_masked,
    shard_mini_batch,
    shard_probes,
    split_step,
    synthetic_samples,
)
from reasoning_grpo.training.checked import checked_gradient, checked_logprobs, weight_reader
from reasoning_grpo.training.guard import Guard
from reasoning_grpo.training.protocol import Gradient, MicroBatch, Trainer, all_reduce_sums, loss_metrics, token_metrics


class Learner:
    """Every training rank calls every method. Only rank 0 passes groups and probes.

    A run always has a guard. Tools that have no engine to compare with pass None.
    """

    def __init__(
        self, config: Config, job: Job, layout: Layout, shape: ModelShape, trainer: Trainer, guard: Guard | None
    ) -> None:
        self._config, self._job, self._layout, self._shape, self._guard = config, job, layout, shape, guard
        self.trainer = trainer
        self.micro_batch_tokens = config.system.micro_batch(job.device.type == "cpu")
        self.version = 0  # of the weights: the last step that was trained

    def update(self, step: int, groups: Sequence[Group], probes: Sequence[list[Sample]] = ()) -> dict[str, float]:
        """Train on the step's selected samples: one optimizer update per mini-batch and epoch. Return the metrics."""
        config, optimizer = self._config, self._config.optimizer
        learning_rate = optimizer.rate_at(step)
        probe_mismatch = self.probe_mismatch(probes) if self._guard and config.rollout.max_lag else None
        parts = split_step(groups, config.selection.group_size, optimizer.mini_batches)
        mini_batches = [self.dispatch(part) for part in parts]
        for batches, _ in mini_batches[1:]:  # these run after the weights have moved, so score them now
            batches[:] = [replace(batch, old_logprobs=self.score(batch.samples)) for batch in batches]

        updates: list[dict[str, float]] = []
        for batches, counts in mini_batches * optimizer.updates_per_step:  # each epoch repeats the same lists
            gradient = self.forward_backward(batches, counts["loss_tokens"])
            updates.append(self.metrics(batches, gradient, counts["loss_tokens"]))
            if len(updates) == 1:  # the weights have not moved yet, so now every sample has its old log-probs
                pairs = zip(batches, gradient.logprobs, strict=True)
                batches[:] = [replace(batch, old_logprobs=logprobs) for batch, logprobs in pairs]
                whole_step = [batch for part, _ in mini_batches for batch in part]
                mismatches = self._check_mismatch(step, whole_step, probe_mismatch)
            if self._guard:
                self._guard.check_gradient(step, gradient.norm)
            if counts["loss_tokens"]:  # if every group was filtered out, momentum alone must not move the weights
                self.trainer.optimizer_step(learning_rate)
            self.trainer.zero_grad()
        self.version = step

        # Report the first epoch's means, but the clip fraction of the last, where clipping acts most.
        sizes = [counts for _, counts in mini_batches]
        metrics = _epoch_means(updates[: len(sizes)], sizes) | mismatches
        metrics["clip_fraction"] = _epoch_means(updates[-len(sizes) :], sizes)["clip_fraction"]
        metrics |= {name: sum(counts[name] for _, counts in mini_batches) for name in mini_batches[0][1]}
        metrics["micro_batches"] = max(len(batches) for batches, _ in mini_batches)
        if config.loss.mask_truncated:
            masked = [is_masked(sample, config) for group in groups for sample in group.selected]
            metrics["truncation_mask_fraction"] = sum(masked) / max(len(masked), 1)
        return metrics | {"learning_rate": learning_rate}

    def _check_mismatch(self, step: int, batches: list[MicroBatch], probe_mismatch: float | None) -> dict[str, float]:
        """Judge the mean over all of the step's tokens, so that one spike in a small mini-batch ends no run."""
        totals = all_reduce_sums(list(map(_mismatch_sums, batches)))
        metrics = {"logprob_gap": totals["mismatch"] / totals["tokens"]}
        if probe_mismatch is not None:  # the samples' own mismatch then measures their staleness, and is no fault
            metrics = {"logprob_gap": probe_mismatch, "lag_gap": metrics["logprob_gap"]}
        if self._guard:
            self._guard.check_mismatch(step, metrics["logprob_gap"])
        return metrics

    def dispatch(self, groups: Sequence[Group]) -> tuple[list[MicroBatch], dict[str, int]]:
        """Send each rank its part of a mini-batch. Return this rank's micro-batches, and the mini-batch's counts."""
        job, shards = self._job, []
        if job.is_main:
            shards = shard_mini_batch(groups, self._config, self._shape, job.ranks, self.micro_batch_tokens)
        shard = job.everyone.scatter(dict(enumerate(shards)), range(job.ranks))
        assert shard
        micro_batches, counts = shard
        loss_samples = max(counts.pop("loss_samples"), 1)  # the other counts are logged
        return [self._micro_batch(samples or [DUMMY_SAMPLE], loss_samples) for samples in micro_batches], counts

    def score(self, samples: Sequence[Sample], reference: bool = False) -> Tensor:
        return checked_logprobs(self.trainer.score(samples, reference), samples, "score", self._job.device)

    def forward_backward(self, batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        return checked_gradient(self.trainer.forward_backward(batches, max(loss_tokens, 1)), batches, self._job.device)

    def metrics(self, batches: Sequence[MicroBatch], gradient: Gradient, loss_tokens: int) -> dict[str, float]:
        """Return the trainer's metrics, with the gradient norm."""
        settings, loss_tokens, metrics = self._config.loss, max(loss_tokens, 1), gradient.metrics
        scored = list(zip(batches, gradient.logprobs, strict=True))
        if {"loss", *token_metrics(settings)} - metrics.keys():
            sums = [batch.loss(logprobs, settings, loss_tokens)[1] for batch, logprobs in scored]
            metrics = loss_metrics(sums, settings, loss_tokens) | metrics
        return metrics | {"grad_norm": gradient.norm}

    def probe_mismatch(self, probes: Sequence[list[Sample]]) -> float:
        """Return the mean |trainer − engine| log-prob on a probe, for the engine that is furthest off."""
        job, worst = self._job, torch.zeros((), device=self._job.device)
        shards = shard_probes(probes, job.ranks) if job.is_main else []
        for samples in job.everyone.scatter(dict(enumerate(shards)), range(job.ranks)) or []:
            logprobs = self.score(samples or [DUMMY_SAMPLE])
            if samples:
                mismatch = (logprobs - self._engine_logprobs(samples)).abs().mean()
                worst = worst.maximum(mismatch.nan_to_num(torch.inf))  # the ranks' maximum could lose a NaN
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return worst.item()

    def weights(self) -> ShardedWeights:
        """Return this rank's part of the weights, for the sync."""
        return ShardedWeights(self.version, weight_reader(self.trainer, self._shape, self._layout, self._job))

    def warm_up(self) -> None:
        """Compile and allocate for the largest micro-batch and the smallest, without updating anything."""
        config = self._config
        tokens = min(self.micro_batch_tokens, config.samples_per_step * config.max_sequence_length)
        largest = synthetic_samples(tokens, config.max_sequence_length, self._shape.config.vocab_size)
        for samples in (largest, [DUMMY_SAMPLE]):
            self.score(samples)
            self.forward_backward([self._micro_batch(samples, len(samples))], tokens)
            self.trainer.zero_grad()

    def _micro_batch(self, episodes: list[Sample], loss_samples: int) -> MicroBatch:
        samples = turns_of(episodes)
        lengths = torch.tensor([len(sample.completion.token_ids) for sample in samples])
        advantages = token_advantages(torch.tensor([sample.advantage for sample in samples]), lengths)
        in_loss = torch.tensor([sample.in_loss for sample in samples]).repeat_interleave(lengths)
        return MicroBatch(
            samples,
            advantages=to_device(advantages, self._job.device),
            in_loss=to_device(in_loss, self._job.device),
            engine_logprobs=self._engine_logprobs(samples),
            reference_logprobs=self.score(samples, reference=True) if self._config.loss.kl_weight else None,
            loss_samples=loss_samples,
            max_new_tokens=self._config.rollout.max_new_tokens,
            episode_lengths=[episode.sampled_tokens for episode in episodes] if len(samples) > len(episodes) else None,
        )

    def _engine_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        values = np.concatenate([sample.completion.logprobs for sample in samples])
        return to_device(torch.from_numpy(values).float(), self._job.device)


def _epoch_means(updates: Sequence[dict[str, float]], sizes: Sequence[dict[str, int]]) -> dict[str, float]:
    """Average each metric over the mini-batches that have tokens for it, so that an empty one dilutes nothing."""
    means = {}
    for name in updates[0]:
        tokens = "loss_tokens" if name == "loss" else "trained_tokens"
        values = [update[name] for update, size in zip(updates, sizes, strict=True) if size[tokens]]
        if name == "grad_norm" or not values:  # `replay` compares the norm with that of earlier releases' logs
            values = [update[name] for update in updates]
        means[name] = fmean(values)
    return means


def _mismatch_sums(batch: MicroBatch) -> dict[str, Tensor]:
    """Compare every real token, also those outside the loss, which are only there for the guard."""
    assert batch.old_logprobs is not None
    is_real = torch.full_like(batch.in_loss, batch.samples[0] is not DUMMY_SAMPLE)
    mismatch = torch.where(is_real, batch.old_logprobs - batch.engine_logprobs, 0).abs()
    return {"mismatch": mismatch.sum(dtype=torch.float32), "tokens": is_real.sum(dtype=torch.float32)}
