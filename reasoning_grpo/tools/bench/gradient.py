"""Read the gradient of any trainer, although the protocol shows only its weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from reasoning_grpo.config import changed
from reasoning_grpo.launch.stages import RankContext, start_learner
from reasoning_grpo.models.weight_files import ReadRows
from reasoning_grpo.tools.bench.fixed_work import synthetic_groups
from reasoning_grpo.training.learner import Learner

SKETCH = "reasoning_grpo.tools.bench.gradient:sketch_gradient"
# If epsilon is far above the gradient, Adam's first update is the gradient × the rate ÷ epsilon.
# At a huge rate, the initial weights vanish beside that.
EPSILON, RATE = 1e8, 1e20
LINEAR_ADAM = {"optimizer.epsilon": EPSILON, "optimizer.weight_decay": 0, "optimizer.clip_norm": 1e9}


def applied_gradient(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """Yield the gradient of a trainer that was started with LINEAR_ADAM and has made no update. This ruins it."""
    learner.trainer.optimizer_step(RATE)
    for name, weight in learner.trainer.weights():
        yield name, weight.float() * (-EPSILON / RATE)


def sketch_gradient(rank: RankContext, read: ReadRows) -> tuple[dict[str, Tensor], str]:
    """Return a random projection of each tensor of one batch's gradient, and the precision. Every rank runs this.

    Two such projections lie about as far apart as the gradients do, and are far smaller.
    """
    if not rank.job.trains:
        return {}, rank.job.precision
    config, projections = changed(rank.config, LINEAR_ADAM), {}
    learner = start_learner(replace(rank, config=config), guard=None, read=read)
    batches, counts = learner.dispatch(synthetic_groups(config, rank.model_folder))
    learner.forward_backward(batches, counts["loss_tokens"])
    for name, gradient in applied_gradient(learner):
        factors = torch.randn(len(gradient), generator=torch.Generator().manual_seed(0))
        projections[name] = factors @ gradient.cpu() if gradient.ndim > 1 else gradient.cpu()
    return projections, rank.job.precision


def relative_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    differences = {name: actual[name].cpu() - tensor for name, tensor in expected.items()}
    return total_norm(differences) / total_norm(expected)


def total_norm(tensors: Mapping[str, Tensor]) -> float:
    return math.hypot(*(tensor.norm().item() for tensor in tensors.values()))
