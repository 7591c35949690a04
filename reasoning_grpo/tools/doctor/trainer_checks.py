"""The clauses of the trainer's contract. Each starts a trainer of its own, and compares it with the plain model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.models.weights import checkpoint_views, stored_tensors
from reasoning_grpo.records import Group, Progress, Sample
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_learner
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.saving import Checkpoints
from reasoning_grpo.tools.bench.fixed_work import synthetic_groups
from reasoning_grpo.tools.bench.gradient import LINEAR_ADAM, applied_gradient, relative_error, total_norm
from reasoning_grpo.tools.doctor.checks import Result, judged, within
from reasoning_grpo.tools.doctor.plain_model import PlainModel, Weights, chosen_samples
from reasoning_grpo.training.checked import StackedWeights
from reasoning_grpo.training.learner import Learner, NoLearner

# Several micro-batches of unlike sizes, and a temperature that cannot be ignored.
COMMON = {"system.micro_batch_tokens": 32, "rollout.temperature": 0.7, "loss.kl_weight": 0}
# Under these, each of AdamW's settings changes a second update by more than rounding does.
ADAMW = {
    "optimizer.beta1": 0.5,
    "optimizer.beta2": 0.6,
    "optimizer.epsilon": 1e-3,
    "optimizer.weight_decay": 2.0,
    "optimizer.warmup_steps": 2,
    "optimizer.clip_norm": 1e9,
}
SMALL_CLIP_NORM = 1e-3


class TrainerChecks:
    """Ranks that only generate take part in `checkpoint` alone."""

    def __init__(self, rank: RankContext) -> None:
        self._rank, self._rounding = rank, ROUNDING[rank.job.precision]

    def scores(self) -> Result:
        learner, plain = self._start({"loss.kl_weight": 0.1})
        samples = chosen_samples(self._groups(1)[:1])
        gaps = [_gap(learner.score(samples), plain.score(samples))]
        learner.update(1, self._groups(1))
        gaps.append(_gap(learner.score(samples, reference=True), plain.score(samples)))
        what = "The trainer's log-probs, and the starting model's after an update, differ from a plain model's by {}"
        return within(_largest(gaps), self._rounding.guard_gap, what)

    def weights(self) -> Result:
        learner, plain = self._start({})
        samples, gaps = chosen_samples(self._groups(1)[:1]), []
        is_exact = _are_equal(self._weights(learner, plain), plain.weights())
        for step in (1, 2):
            learner.update(step, self._groups(1))
            plain.load(self._weights(learner, plain))
            gaps.append(_gap(learner.score(samples), plain.score(samples)))
        if not is_exact:
            return judged(False, "Before any update, the trainer's weights are not exactly the starting ones.")
        what = "After each update, a plain model with the trainer's weights differs from the trainer by {} nats"
        return within(_largest(gaps), self._rounding.guard_gap, what)

    def gradients(self) -> Result:
        learner, plain = self._start(LINEAR_ADAM)
        batches, counts = learner.deal(self._groups(1))
        learner.forward_backward(batches, 1)
        learner.trainer.zero_grad()  # which must leave no trace
        norm = learner.forward_backward(batches, counts["loss_tokens"]).norm
        expected = plain.gradient(chosen_samples(self._groups(1)))
        errors = [relative_error(dict(applied_gradient(learner)), expected), abs(norm / total_norm(expected) - 1)]
        what = f"In {self._rank.job.precision} they differ from a plain implementation's by {{}} of their norm"
        return within(_largest(errors), self._rounding.gradient, what)

    def ratio_and_kl(self) -> Result:
        """As in a later update: a third of the ratios are below the clip, and a third above it."""
        learner, plain = self._start(
            LINEAR_ADAM | {"loss.kl_weight": 0.5, "loss.clip_low": 0.2, "loss.clip_high": 0.28}
        )

        def earlier(samples: Sequence[Sample], shift: int) -> Tensor:
            ids = torch.tensor([token for one in samples for token in one.completion.token_ids])
            return plain.score(samples) + 0.7 * ((ids + shift) % 3 - 1)

        device, (batches, counts) = self._rank.job.device, learner.deal(self._groups(1))
        batches = [
            replace(
                one,
                old_logprobs=earlier(one.samples, 0).to(device),
                reference_logprobs=earlier(one.samples, 1).to(device),
            )
            for one in batches
        ]
        learner.forward_backward(batches, counts["loss_tokens"])
        samples = chosen_samples(self._groups(1))
        expected = plain.gradient(samples, old=earlier(samples, 0), reference=earlier(samples, 1))
        what = "With clipped ratios and a KL term, the gradient differs by {} of its norm"
        return within(relative_error(dict(applied_gradient(learner)), expected), self._rounding.gradient, what)

    def clipping(self) -> Result:
        learner, plain = self._start(LINEAR_ADAM | {"optimizer.clip_norm": SMALL_CLIP_NORM})
        batches, counts = learner.deal(self._groups(1))
        learner.forward_backward(batches, counts["loss_tokens"])
        expected_names = plain.weights()
        norm = total_norm({name: one for name, one in applied_gradient(learner) if name in expected_names})
        what = f"Under optimizer.clip_norm={SMALL_CLIP_NORM:g}, the applied gradient's norm is off by a share of {{}}"
        return within(abs(norm / SMALL_CLIP_NORM - 1), self._rounding.grad_norm, what)

    def optimizer(self) -> Result:
        learner, plain = self._start(ADAMW)
        adamw, start = self._config(ADAMW).optimizer, plain.weights()
        betas = adamw.beta1, adamw.beta2
        optimizer = torch.optim.AdamW(plain.model.parameters(), 0, betas, adamw.epsilon, adamw.weight_decay)
        for step in (1, 2):
            optimizer.param_groups[0]["lr"] = learner.update(step, self._groups(step))["learning_rate"]
            plain.gradient(chosen_samples(self._groups(step)))
            optimizer.step()
        error = relative_error(_moves(start, self._weights(learner, plain)), _moves(start, plain.weights()))
        return within(
            error, self._rounding.grad_norm, "Two updates differ from those of torch's AdamW by a share of {}"
        )

    def checkpoint(self) -> Result | None:
        job, keys = self._rank.job, {"system.checkpoint_last": True}
        config, folder = self._config(keys), RunFolder(self._rank.folder.path / "saved")
        if not job.trains:
            checkpoints = Checkpoints(config, folder, job, NoLearner())
            checkpoints.save_last(Progress(1))
            checkpoints.restore()
            return None
        (saved, plain), (fresh, _) = self._start(keys), self._start(keys)
        saved.update(1, self._groups(1))
        Checkpoints(config, folder, job, saved).save_last(Progress(1))
        step = Checkpoints(config, folder, job, fresh).restore().step
        before, restored = self._weights(saved, plain), self._weights(fresh, plain)
        for learner in (saved, fresh):
            learner.update(2, self._groups(2))
        error = relative_error(*(_moves(before, self._weights(learner, plain)) for learner in (fresh, saved)))
        what = "The weights came back bit for bit, and the next update differs by a share of {}"
        if step != 1 or not _are_equal(restored, before):
            return judged(False, "The weights did not come back as they were saved.")
        return within(error, self._rounding.gradient, what)

    def _config(self, keys: dict[str, Any]) -> Config:
        return changed(self._rank.config, COMMON | keys)

    def _start(self, keys: dict[str, Any]) -> tuple[Learner, PlainModel]:
        rank = replace(self._rank, config=self._config(keys))
        return start_learner(rank, guard=None), PlainModel(rank.model_folder, rank.config)

    def _groups(self, step: int) -> list[Group]:
        return synthetic_groups(self._rank.config, self._rank.model_folder, step)

    def _weights(self, learner: Learner, plain: PlainModel) -> Weights:
        """Through the check of their names and shapes."""
        like = stored_tensors(plain.model)
        stacked = StackedWeights(learner.trainer.weights(), like, torch.device("cpu"))
        return {matrix: view.clone() for name in like for matrix, view in checkpoint_views(name, stacked(name))}


def _gap(ours: Tensor, expected: Tensor) -> float:
    return (ours.cpu() - expected).abs().mean().item()


def _largest(errors: list[float]) -> float:
    """Python's `max` could lose a NaN."""
    return torch.tensor(errors).max().item()


def _moves(before: Weights, after: Weights) -> Weights:
    return {name: after[name] - tensor for name, tensor in before.items()}


def _are_equal(ours: Weights, expected: Weights) -> bool:
    return all(torch.equal(ours[name], tensor) for name, tensor in expected.items())
