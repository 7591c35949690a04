"""What an update logs, whichever trainer made it."""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.config.schema import LossConfig
from reasoning_grpo.training.batching import DUMMY_SAMPLE
from reasoning_grpo.training.protocol import Gradient, MicroBatch


def update_metrics(
    batches: Sequence[MicroBatch], gradient: Gradient, settings: LossConfig, loss_tokens: int
) -> dict[str, float]:
    """Means over the tokens of all ranks. The host waits for the device only once."""
    parts = [_sums(batch, logprobs, settings) for batch, logprobs in zip(batches, gradient.logprobs, strict=True)]
    table = torch.stack([torch.stack(list(part.values())) for part in parts]).sum(0)
    dist.all_reduce(table)
    sums = dict(zip(parts[0], table.tolist(), strict=True))
    computed = max(sums["computed_tokens"], 1)  # the loss's denominator also counts those that were skipped
    metrics = {
        "loss": sums["loss"] / max(loss_tokens, 1),
        "logprob_gap": sums["gap"] / sums["compared_tokens"],
        "clip_fraction": sums["clipped"] / computed,
        "sampling_kl": sums["sampling_kl"] / computed,
        "grad_norm": gradient.norm,
    }
    if settings.kl_weight:
        metrics["kl"] = sums["kl"] / computed
    return gradient.metrics | metrics


def step_metrics(passes: Sequence[Sequence[dict[str, float]]]) -> dict[str, float]:
    """Means over the mini-batches of the first pass. The clip's share is the last pass's, where it acts most."""
    means = {name: fmean(update[name] for update in passes[0]) for name in passes[0][0]}
    return means | {"clip_fraction": fmean(update["clip_fraction"] for update in passes[-1])}


def _sums(batch: MicroBatch, logprobs: Tensor, settings: LossConfig) -> dict[str, Tensor]:
    """The gap also takes in samples that are only there for the guard."""
    before_updates = logprobs if batch.old_logprobs is None else batch.old_logprobs
    compared = torch.full_like(batch.in_loss, batch.samples[0] is not DUMMY_SAMPLE)
    by_token = batch.loss_terms(logprobs, settings)._asdict() | {
        "computed_tokens": batch.in_loss,
        "compared_tokens": compared,
        "gap": torch.where(compared, before_updates - batch.engine_logprobs, 0).abs(),
    }
    return {name: values.sum(dtype=torch.float32) for name, values in by_token.items()}
