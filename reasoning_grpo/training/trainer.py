"""One step's update: accumulate the gradient over micro-batches, check it, and apply AdamW."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.algorithm.loss import clipped_tokens, kl_estimate, policy_loss
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.shards import ShardedWeights
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import holds_experts
from reasoning_grpo.records import Completion, Group, Probe
from reasoning_grpo.training import guard
from reasoning_grpo.training.batching import Sample, deal_probes, deal_step, made_up_samples
from reasoning_grpo.training.fsdp.experts import ExpertLoad
from reasoning_grpo.training.fsdp.packing import Pack, pack_samples, to_device
from reasoning_grpo.training.fsdp.policy import load_policy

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
    counts: dict[str, int]


class NoTrainer:
    """Stands in on a rank that only generates."""

    version = 0

    def update(self, step: int, groups: Sequence[Group], probes: Sequence[Probe] = ()) -> dict[str, float]:
        return {}

    def warm_up(self) -> None:
        pass

    def weights(self) -> None:
        pass

    def state(self) -> dict[str, Tensor]:
        return {}


class Trainer:
    def __init__(self, config: Config, model_folder: Path, job: Job) -> None:
        self._config = config
        self._job = job
        self.micro_batch_tokens = config.system.micro_batch(job.device.type == "cpu")
        self._gap_limit = config.rollout.max_logprob_gap or guard.gap_limit(job.dtype, config.rollout.temperature)
        self._shape, self.layout = model_shape(model_folder), choose_layout(config.system, model_folder)
        # One rank in fp32 has nothing to shard or cast, and FSDP's copies would take a third of its time.
        meshes = self.layout.meshes(job.device.type) if job.ranks > 1 or job.dtype != torch.float32 else None
        load = partial(load_policy, model_folder, config, job, meshes=meshes)
        self.policy = load(self.layout)
        self.reference = load(self.layout, frozen=True) if config.loss.kl_weight else None
        self._load = (
            ExpertLoad(self.policy.expert_layers(), self._shape.experts, job.device) if self._shape.experts else None
        )
        self.version = 0  # the last step that was trained
        adamw, named = config.optimizer, list(self.policy.model.named_parameters())
        self.optimizer = torch.optim.AdamW(
            # The fused kernel takes tensors of one mesh at a time.
            [{"params": [one for name, one in named if holds_experts(name) == kind]} for kind in (False, True)],
            lr=adamw.learning_rate,
            betas=(adamw.beta1, adamw.beta2),
            eps=adamw.epsilon,
            weight_decay=adamw.weight_decay,
            fused=True,
        )

    def update(self, step: int, groups: Sequence[Group], probes: Sequence[Probe] = ()) -> dict[str, float]:
        """Train on the step's groups. The first rank passes them, and under lag the probes. Returns the metrics."""
        adamw = self._config.optimizer
        learning_rate = adamw.learning_rate * min(1, step / max(adamw.warmup_steps, 1))
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = learning_rate
        probe_gap = self.probe_gap(probes) if self._config.rollout.max_lag else None
        batch = self.make_batch(groups)
        first = self._update_once(step, batch, probe_gap)
        for _ in range(adamw.updates_per_step - 1):
            first["clip_fraction"] = self._update_once(step, batch, probe_gap)["clip_fraction"]  # 0 in the first
        self.version = step
        return first | batch.counts | {"learning_rate": learning_rate, "micro_batches": len(batch.micro_batches)}

    def warm_up(self) -> None:
        """Compile and allocate for the largest pack and the smallest. No weight and none of Adam's state moves."""
        config = self._config
        tokens = min(self.micro_batch_tokens, config.samples_per_step * config.max_sequence_length)
        for members in (made_up_samples(tokens, config.max_sequence_length, self._shape.config.vocab_size), [FILLER]):
            micro = MicroBatch(pack_samples(members), is_filler=False)
            if config.rollout.max_lag:  # the probes' pass has no gradient, and is compiled apart
                with torch.no_grad():
                    self.policy(micro.pack)
            self.accumulate_gradient(StepBatch([micro], {"loss_tokens": tokens}))
            self.optimizer.zero_grad()

    def weights(self) -> ShardedWeights:
        return ShardedWeights(self.version, self.policy.stored())

    def state(self) -> dict[str, Tensor]:
        """The live weights and Adam's state, named and shaped alike in any layout. Loading fills them in place."""
        state = {f"weights.{name}": tensor for name, tensor in self.policy.stored().items()}
        for name, parameter in self.policy.model.named_parameters():
            adam = self.optimizer.state[parameter]
            if not adam:  # as AdamW would make it; torch's own helper takes a step, which shifts its bias correction
                adam["step"] = torch.zeros((), device=self._job.device)
                adam["exp_avg"], adam["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            state |= {
                f"adam.{name}.{part}": self.policy.as_stored(name, one) if one.ndim else one
                for part, one in adam.items()
            }
        return state

    @torch.no_grad()
    def probe_gap(self, probes: Sequence[Probe]) -> float:
        """The mean distance of a probe's log-probs from the trainer's, for the engine that is furthest off."""
        worst = torch.zeros((), device=self._job.device)
        for micro in self.make_probe_batches(probes):
            gap = (self.policy(micro.pack) - to_device(micro.pack.engine_logprobs, worst.device)).abs().mean()
            if not micro.is_filler:
                worst = worst.maximum(gap.nan_to_num(torch.inf))  # the ranks' maximum could lose a NaN
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if self._load:
            self._load.forget()
        return worst.item()

    def make_probe_batches(self, probes: Sequence[Probe]) -> list[MicroBatch]:
        job = self._job
        shares = deal_probes(probes, job.ranks) if job.leads else []
        return _packed(job.everyone.scatter(dict(enumerate(shares)), self.layout.trainers) or [])

    def make_batch(self, groups: Sequence[Group]) -> StepBatch:
        job = self._job
        shares = deal_step(groups, self._config, self._shape, job.ranks, self.micro_batch_tokens) if job.leads else []
        own = job.everyone.scatter(dict(enumerate(shares)), self.layout.trainers)
        assert own
        return StepBatch(_packed(own.micro_batches), own.counts)

    def accumulate_gradient(self, batch: StepBatch) -> dict[str, float]:
        """Leave the raw gradient of the step's loss in the parameters."""
        device, settings = self._job.device, self._config.loss
        total_loss = torch.zeros((), device=device)  # read once, after the loop
        watched, before_updates = torch.zeros(4, device=device), []
        for micro in batch.micro_batches:
            if self.reference is not None and micro.reference_logprobs is None:
                with torch.no_grad():
                    micro.reference_logprobs = self.reference(micro.pack)
            self.policy.expect_more(micro is not batch.micro_batches[-1])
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
                total_tokens=max(batch.counts["loss_tokens"], 1),
                clip_low=settings.clip_low,
                clip_high=settings.clip_high,
                importance_cap=settings.importance_cap,
                kl_weight=settings.kl_weight,
                reference_logprobs=micro.reference_logprobs,
            )
            loss.backward()
            total_loss += loss.detach()
            watched += self._watch(micro, logprobs.detach())
        dist.all_reduce(total_loss)
        dist.all_reduce(watched)
        clipped, sampling_kl, kl = (watched[1:] / watched[0].clamp(min=1)).tolist()
        metrics = {"loss": total_loss.item(), "logprob_gap": self._gap(before_updates)}
        metrics |= {"clip_fraction": clipped, "sampling_kl": sampling_kl} | (
            {} if self.reference is None else {"kl": kl}
        )
        return metrics | ({"expert_imbalance": self._load.imbalance()} if self._load else {})

    def _watch(self, micro: MicroBatch, logprobs: Tensor) -> Tensor:
        """Sums over the loss's tokens: of 1, of the clipped ones, and of the KL to the engine and to the start."""
        pack, settings = micro.pack, self._config.loss
        mask, advantages, engine = (
            to_device(one, logprobs.device) for one in (pack.in_loss, pack.advantages, pack.engine_logprobs)
        )
        old, start = (logprobs if one is None else one for one in (micro.old_logprobs, micro.reference_logprobs))
        clipped = clipped_tokens(logprobs, old, advantages, settings.clip_low, settings.clip_high)
        return torch.where(
            mask, torch.stack([mask, clipped, kl_estimate(engine, old), kl_estimate(old, start)]), 0
        ).sum(1)

    def _gap(self, scored: Sequence[tuple[MicroBatch, Tensor]]) -> float:
        """The mean distance of these log-probs from the engine's, over all ranks."""
        totals = torch.zeros(2, device=self._job.device)
        for micro, logprobs in scored:
            if not micro.is_filler:
                totals[0] += (logprobs - to_device(micro.pack.engine_logprobs, totals.device)).abs().sum()
                totals[1] += len(logprobs)
        dist.all_reduce(totals)
        return (totals[0] / totals[1]).item()

    def _update_once(self, step: int, batch: StepBatch, probe_gap: float | None) -> dict[str, float]:
        metrics = self.accumulate_gradient(batch)
        if probe_gap is not None:
            metrics |= {"lag_gap": metrics["logprob_gap"], "logprob_gap": probe_gap}
        metrics["grad_norm"] = self.policy.clip_gradient(self._config.optimizer.clip_norm)
        guard.require_agreement(step, metrics["logprob_gap"], self._gap_limit)
        guard.require_finite(step, metrics["grad_norm"])
        if batch.counts["loss_tokens"]:  # with every group dropped, momentum alone must not move the weights
            self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics


def _packed(micro_batches: Sequence[list[Sample]]) -> list[MicroBatch]:
    return [MicroBatch(pack_samples(members or [FILLER]), is_filler=not members) for members in micro_batches]
