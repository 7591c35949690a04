"""Our side of a step's update, around any trainer: it deals the samples, takes the metrics and applies the guard."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.algorithm.loss import token_advantages
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.devices import to_device
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.shards import ShardedWeights
from reasoning_grpo.models.shape import ModelShape
from reasoning_grpo.models.weights import stored_tensors
from reasoning_grpo.records import Group, Probe, Sample
from reasoning_grpo.training.batching import DUMMY_SAMPLE, deal_probes, deal_step, split_step, synthetic_samples
from reasoning_grpo.training.checked import StackedWeights, breach, checked_tensor
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from reasoning_grpo.training.guard import Guard
from reasoning_grpo.training.metrics import step_metrics, update_metrics
from reasoning_grpo.training.protocol import Gradient, MicroBatch, Trainer


class Learner:
    """Every training rank calls every method. Only the first passes groups and probes."""

    def __init__(self, config: Config, job: Job, shape: ModelShape, trainer: Trainer, guard: Guard | None) -> None:
        self._config, self._job, self._shape, self._guard = config, job, shape, guard
        self.trainer = trainer
        self.micro_batch_tokens = config.system.micro_batch(job.device.type == "cpu")
        self.version = 0  # the last step that was trained

    def update(self, step: int, groups: Sequence[Group], probes: Sequence[Probe] = ()) -> dict[str, float]:
        """Train on the step's groups. Returns the metrics."""
        config, adamw = self._config, self._config.optimizer
        learning_rate = adamw.rate_at(step)
        probe_gap = self.probe_gap(probes) if self._guard and config.rollout.max_lag else None
        parts = [self.deal(part) for part in split_step(groups, config.selection.group_size, adamw.mini_batches)]
        for batches, _ in parts[1:]:  # their ratios are to the weights before any update
            batches[:] = [replace(one, old_logprobs=self.score(one.samples)) for one in batches]

        passes = [
            [
                self._one_update(step, batches, counts["loss_tokens"], learning_rate, probe_gap)
                for batches, counts in parts
            ]
            for _ in range(adamw.updates_per_step)
        ]
        self.version = step
        totals = {name: sum(counts[name] for _, counts in parts) for name in parts[0][1]}
        most = max(len(batches) for batches, _ in parts)
        return step_metrics(passes) | totals | {"learning_rate": learning_rate, "micro_batches": most}

    def _one_update(
        self, step: int, batches: list[MicroBatch], loss_tokens: int, learning_rate: float, probe_gap: float | None
    ) -> dict[str, float]:
        """The step's first also leaves its log-probs in `batches`, for later passes."""
        gradient = self.forward_backward(batches, loss_tokens)
        metrics = update_metrics(batches, gradient, self._config.loss, loss_tokens)
        if probe_gap is not None:
            metrics |= {"lag_gap": metrics["logprob_gap"], "logprob_gap": probe_gap}
        if self._guard:
            self._guard.check(step, metrics["logprob_gap"], gradient.norm)
        if loss_tokens:  # with every group dropped, momentum alone must not move the weights
            self.trainer.optimizer_step(learning_rate)
        self.trainer.zero_grad()
        if batches[0].old_logprobs is None:
            batches[:] = [replace(one, old_logprobs=old) for one, old in zip(batches, gradient.logprobs, strict=True)]
        return metrics

    def warm_up(self) -> None:
        """Compile and allocate for the largest micro-batch and the smallest. Nothing is updated."""
        config = self._config
        tokens = min(self.micro_batch_tokens, config.samples_per_step * config.max_sequence_length)
        for samples in (
            synthetic_samples(tokens, config.max_sequence_length, self._shape.config.vocab_size),
            [DUMMY_SAMPLE],
        ):
            self.score(samples)
            self.forward_backward([self._micro_batch(samples)], tokens)
            self.trainer.zero_grad()

    def weights(self) -> ShardedWeights:
        if isinstance(self.trainer, FsdpTrainer):  # its experts go straight from their shards to the engines
            return ShardedWeights(self.version, self.trainer.policy.stored().__getitem__)
        like = stored_tensors(self._shape.model)
        return ShardedWeights(self.version, StackedWeights(self.trainer.weights(), like, self._job.device))

    def deal(self, groups: Sequence[Group]) -> tuple[list[MicroBatch], dict[str, int]]:
        """This rank's micro-batches, and the whole step's counts."""
        job = self._job
        shares = deal_step(groups, self._config, self._shape, job.ranks, self.micro_batch_tokens) if job.is_main else []
        own = job.everyone.scatter(dict(enumerate(shares)), range(job.ranks))
        assert own
        return [self._micro_batch(samples or [DUMMY_SAMPLE]) for samples in own.micro_batches], own.counts

    def score(self, samples: Sequence[Sample], reference: bool = False) -> Tensor:
        return self._checked(self.trainer.score(samples, reference), samples, "`score`")

    def forward_backward(self, batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        gradient = self.trainer.forward_backward(batches, max(loss_tokens, 1))
        if not isinstance(gradient, Gradient) or len(gradient.logprobs) != len(batches):
            raise breach("`forward_backward` must return a Gradient with one tensor of log-probs for each micro-batch")
        logprobs = [
            self._checked(own, batch.samples, "`forward_backward`")
            for own, batch in zip(gradient.logprobs, batches, strict=True)
        ]
        return Gradient(float(gradient.norm), logprobs, {name: float(one) for name, one in gradient.metrics.items()})

    def probe_gap(self, probes: Sequence[Probe]) -> float:
        """The mean distance of a probe's log-probs from the trainer's, for the engine that is furthest off."""
        job, worst = self._job, torch.zeros((), device=self._job.device)
        shares = deal_probes(probes, job.ranks) if job.is_main else []
        for samples in job.everyone.scatter(dict(enumerate(shares)), range(job.ranks)) or []:
            logprobs = self.score(samples or [DUMMY_SAMPLE])
            if samples:
                gap = (logprobs - self._engine_logprobs(samples)).abs().mean()
                worst = worst.maximum(gap.nan_to_num(torch.inf))  # the ranks' maximum could lose a NaN
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return worst.item()

    def _micro_batch(self, samples: list[Sample]) -> MicroBatch:
        lengths = torch.tensor([len(sample.completion.token_ids) for sample in samples])
        advantages = token_advantages(torch.tensor([sample.advantage for sample in samples]), lengths)
        in_loss = torch.tensor([sample.in_loss for sample in samples]).repeat_interleave(lengths)
        return MicroBatch(
            samples,
            advantages=to_device(advantages, self._job.device),
            in_loss=to_device(in_loss, self._job.device),
            engine_logprobs=self._engine_logprobs(samples),
            reference_logprobs=self.score(samples, reference=True) if self._config.loss.kl_weight else None,
        )

    def _engine_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        values = np.concatenate([sample.completion.logprobs for sample in samples])
        return to_device(torch.from_numpy(values).float(), self._job.device)

    def _checked(self, logprobs: Tensor, samples: Sequence[Sample], method: str) -> Tensor:
        tokens = sum(len(sample.completion.token_ids) for sample in samples)
        return checked_tensor(logprobs, (tokens,), f"the result of {method}", self._job.device).float()


class NoLearner:
    """Stands in on a rank that only generates."""

    version = 0

    def update(self, step: int, groups: Sequence[Group], probes: Sequence[Probe] = ()) -> dict[str, float]:
        return {}

    def weights(self) -> None:
        pass
