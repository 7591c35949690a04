"""One step's update: accumulate the gradient over micro-batches, check it, and apply AdamW."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.algorithm.loss import policy_loss
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import WeightStream, stored_tensors
from reasoning_grpo.records import Completion, Group
from reasoning_grpo.training import guard
from reasoning_grpo.training.batching import Sample, answer_lengths, made_up_samples, plan_micro_batches, step_samples
from reasoning_grpo.training.packing import Pack, pack_samples, to_device
from reasoning_grpo.training.policy import load_policy, whole

# Run forward and backward by a rank with no work, so that it joins the others' collectives.
FILLER = Sample(prompt_ids=[0, 0], completion=Completion([0], [0.0], finished=True))


@dataclass
class MicroBatch:
    pack: Pack
    is_filler: bool
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


@dataclass(frozen=True)
class StepBatch:
    """This rank's micro-batches, and the whole step's counts."""

    micro_batches: list[MicroBatch]
    loss_tokens: int
    skipped_samples: int = 0
    trained_tokens: int = 0
    flops: int = 0


class NoTrainer:
    """Stands in on a rank that only generates."""

    def update(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        return {}

    def warm_up(self) -> None:
        pass

    def weights(self) -> WeightStream:
        return ()

    def state(self) -> dict[str, Tensor]:
        return {}


class Trainer:
    def __init__(self, config: Config, model_folder: Path, job: Job) -> None:
        self._config = config
        self._job = job
        self.micro_batch_tokens = config.system.micro_batch(job.device.type == "cpu")
        self._gap_limit = config.rollout.max_logprob_gap or guard.GAP_LIMITS[job.dtype]
        self._shape = model_shape(model_folder)
        self.policy = load_policy(model_folder, config, job)
        self.reference = load_policy(model_folder, config, job).requires_grad_(False) if config.loss.kl_weight else None
        # Lagged groups come from the weights before the last update, so the guard needs those.
        self._earlier = load_policy(model_folder, config, job).requires_grad_(False) if config.rollout.max_lag else None
        adamw = config.optimizer
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters(),
            lr=adamw.learning_rate,
            betas=(adamw.beta1, adamw.beta2),
            eps=adamw.epsilon,
            weight_decay=adamw.weight_decay,
            fused=True,
        )

    def update(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        """Train on the groups of the whole step, which every rank passes. Returns the step's metrics."""
        adamw = self._config.optimizer
        learning_rate = adamw.learning_rate * min(1, step / max(adamw.warmup_steps, 1))
        self.optimizer.param_groups[0]["lr"] = learning_rate
        batch = self.make_batch(groups)
        earlier_gap = None
        if self._earlier is not None:
            judged = batch.micro_batches[0]  # all of them would be a second forward pass
            with torch.no_grad():
                earlier_gap = self._gap([(judged, self._earlier(judged.pack))])
            self._earlier.copy_weights(self.policy)
        first = self._update_once(step, batch, earlier_gap)
        for _ in range(adamw.updates_per_step - 1):
            self._update_once(step, batch, earlier_gap)
        return first | {
            "learning_rate": learning_rate,
            "loss_tokens": batch.loss_tokens,
            "skipped_samples": batch.skipped_samples,
            "micro_batches": len(batch.micro_batches),
            "trained_tokens": batch.trained_tokens,
            "training_flops": batch.flops * adamw.updates_per_step,
        }

    def warm_up(self) -> None:
        """Compile and allocate for the largest pack and the smallest. No weight and none of Adam's state moves."""
        config = self._config
        tokens = min(self.micro_batch_tokens, config.samples_per_step * config.max_sequence_length)
        for members in (made_up_samples(tokens, config.max_sequence_length, self._shape.config.vocab_size), [FILLER]):
            micro = MicroBatch(pack_samples(members), is_filler=False)
            if self._earlier is not None:
                with torch.no_grad():
                    self._earlier(micro.pack)
            self.accumulate_gradient(StepBatch([micro], loss_tokens=tokens))
            self.optimizer.zero_grad()

    def weights(self) -> WeightStream:
        return self.policy.weights()

    def state(self) -> dict[str, Tensor]:
        """The live weights and Adam's state, by names that no layout changes. Loading fills them in place."""
        state = {f"weights.{name}": tensor for name, tensor in stored_tensors(self.policy.model).items()}
        if self._earlier is not None:
            state |= {f"earlier.{name}": tensor for name, tensor in stored_tensors(self._earlier.model).items()}
        for name, parameter in self.policy.model.named_parameters():
            adam = self.optimizer.state[parameter]
            if not adam:  # as AdamW would make it; torch's own helper takes a step, which shifts its bias correction
                adam["step"] = torch.zeros((), device=self._job.device)
                adam["exp_avg"], adam["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            state |= {f"adam.{name}.{part}": tensor for part, tensor in adam.items()}
        return state

    def make_batch(self, groups: Sequence[Group]) -> StepBatch:
        # Under a KL term, a sample with no advantage still has a gradient.
        samples = step_samples(groups, self._config.system.skip_zero_advantage and self.reference is None)
        own = plan_micro_batches(samples.by_group, self._job.ranks, self.micro_batch_tokens)[self._job.rank]
        micro_batches = [MicroBatch(pack_samples(members or [FILLER]), is_filler=not members) for members in own]
        trained = [(len(group[0].prompt_ids), answer_lengths(group)) for group in samples.by_group if group[0].in_loss]
        tokens, flops = sum(sum(lengths) for _, lengths in trained), sum(starmap(self._shape.training_flops, trained))
        return StepBatch(micro_batches, samples.loss_tokens, samples.skipped, tokens, flops)

    def accumulate_gradient(self, batch: StepBatch) -> dict[str, float]:
        """Leave the raw gradient of the step's loss in the parameters."""
        device, settings = self._job.device, self._config.loss
        total_loss = torch.zeros((), device=device)  # read once, after the loop
        before_updates = []
        for micro in batch.micro_batches:
            if self.reference is not None and micro.reference_logprobs is None:
                with torch.no_grad():
                    micro.reference_logprobs = self.reference(micro.pack)
            logprobs = self.policy(micro.pack)
            if micro.old_logprobs is None:
                micro.old_logprobs = logprobs.detach()  # the weights have not moved yet
            before_updates.append((micro, micro.old_logprobs))
            loss = policy_loss(
                logprobs,
                old_logprobs=micro.old_logprobs,
                engine_logprobs=to_device(micro.pack.engine_logprobs, device),
                advantages=to_device(micro.pack.advantages, device),
                mask=to_device(micro.pack.in_loss, device),
                total_tokens=max(batch.loss_tokens, 1),
                clip_low=settings.clip_low,
                clip_high=settings.clip_high,
                importance_cap=settings.importance_cap,
                kl_weight=settings.kl_weight,
                reference_logprobs=micro.reference_logprobs,
            )
            (loss * self._job.ranks).backward()  # FSDP averages over the ranks, and we want their sum
            total_loss += loss.detach()
        dist.all_reduce(total_loss)
        return {"loss": total_loss.item(), "logprob_gap": self._gap(before_updates)}

    def _gap(self, scored: Sequence[tuple[MicroBatch, Tensor]]) -> float:
        """The mean distance of these log-probs from the engine's, over all ranks."""
        totals = torch.zeros(2, device=self._job.device)
        for micro, logprobs in scored:
            if not micro.is_filler:
                totals[0] += (logprobs - to_device(micro.pack.engine_logprobs, totals.device)).abs().sum()
                totals[1] += len(logprobs)
        dist.all_reduce(totals)
        return (totals[0] / totals[1]).item()

    def _update_once(self, step: int, batch: StepBatch, earlier_gap: float | None) -> dict[str, float]:
        metrics = self.accumulate_gradient(batch)
        if earlier_gap is not None:
            metrics |= {"lag_gap": metrics["logprob_gap"], "logprob_gap": earlier_gap}
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self._config.optimizer.clip_norm)
        metrics["grad_norm"] = whole(norm).item()
        guard.require_agreement(step, metrics["logprob_gap"], self._gap_limit)
        guard.require_finite(step, metrics["grad_norm"])
        if batch.loss_tokens:  # with every group dropped, momentum alone must not move the weights
            self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics
