"""Check a trainer against its protocol. Each check starts a new trainer, and compares it with the plain model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.distributed.shards import local_rows
from reasoning_grpo.launch.stages import RankContext, start_learner
from reasoning_grpo.models.weights import checkpoint_views, stored_tensors
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.saving import Checkpoints
from reasoning_grpo.records import Group, Progress, Sample, Turn, samples_of, turns_of
from reasoning_grpo.tools.bench.fixed_work import synthetic_groups
from reasoning_grpo.tools.bench.gradient import LINEAR_ADAM, applied_gradient, relative_error, total_norm
from reasoning_grpo.tools.doctor.checks import EPISODE_FIX, found, within
from reasoning_grpo.tools.doctor.plain_model import PlainModel, Weights, selected_samples
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.training.checked import StackedWeights
from reasoning_grpo.training.learner import Learner
from reasoning_grpo.training.protocol import KL_KEYS, MicroBatch, ShardedTrainer

# Several micro-batches of unequal sizes, and a temperature that cannot be ignored.
COMMON = {"system.micro_batch_tokens": 32, "rollout.temperature": 0.7, "loss.kl_weight": 0}
# Only the check "loss variants" changes these, so that a fault in a variant fails nothing else.
DEFAULT_LOSS = {
    f"loss.{name}": KEYS[f"loss.{name}"].field.default
    for name in ("objective", "aggregation", "importance_mask", "importance_bounds", "kl_cap", "kl_gradient")
}
LATER_UPDATE = LINEAR_ADAM | {"loss.kl_weight": 0.5, "loss.clip_low": 0.2, "loss.clip_high": 0.28}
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

    def scores(self) -> Finding:
        learner, plain = self._start({"loss.kl_weight": 0.1})
        samples = selected_samples(self._groups(1)[:1])
        mismatches = [_mismatch(learner.score(samples), plain.score(samples))]
        learner.update(1, self._groups(1))
        mismatches.append(_mismatch(learner.score(samples, reference=True), plain.score(samples)))
        template = (
            "The trainer's log-probs, and the reference policy's after an update, differ from a plain model's by {}"
        )
        return within(_largest(mismatches), self._rounding.guard_gap, template)

    def weights(self) -> Finding:
        learner, plain = self._start({})
        samples, mismatches = selected_samples(self._groups(1)[:1]), []
        is_exact = _are_equal(self._weights(learner, plain), plain.weights())
        wrong_shards = self._wrong_shards(learner, plain)
        for step in (1, 2):
            learner.update(step, self._groups(1))
            plain.load(self._weights(learner, plain))
            mismatches.append(_mismatch(learner.score(samples), plain.score(samples)))
            wrong_shards += self._wrong_shards(learner, plain)
        if not is_exact:
            return found("failed", "Before any update, the trainer's weights are not exactly the initial ones.")
        if wrong_shards:
            message = f"`sharded_weights` gives rank {self._rank.job.rank} a shard of {wrong_shards[0]}"
            return found("failed", f"{message} that is not its rows of what `weights` gives.")
        template = "After each update, a plain model with the trainer's weights differs from the trainer by {} nats"
        return within(_largest(mismatches), self._rounding.guard_gap, template)

    def gradients(self) -> Finding:
        learner, plain = self._start(LINEAR_ADAM)
        batches, counts = learner.dispatch(self._groups(1))
        learner.forward_backward(batches, 1)
        learner.trainer.zero_grad()  # which must leave no trace
        norm = learner.forward_backward(batches, counts["loss_tokens"]).norm
        expected = plain.gradient(selected_samples(self._groups(1)))
        errors = [relative_error(dict(applied_gradient(learner)), expected), abs(norm / total_norm(expected) - 1)]
        template = f"In {self._rank.job.precision} they differ from a plain implementation's by {{}} of their norm"
        return within(_largest(errors), self._rounding.gradient, template)

    def ratio_and_kl(self) -> Finding:
        """Imitate a later update: a third of the ratios lie below the clip range, and a third above it."""
        learner, plain = self._start(LATER_UPDATE)

        def earlier(samples: Sequence[Sample], shift: int) -> Tensor:
            ids = torch.tensor([token for sample in samples for token in sample.completion.token_ids])
            return plain.score(samples) + 0.7 * ((ids + shift) % 3 - 1)

        device, (batches, counts) = self._rank.job.device, learner.dispatch(self._groups(1))
        batches = [
            replace(
                batch,
                old_logprobs=earlier(batch.samples, 0).to(device),
                reference_logprobs=earlier(batch.samples, 1).to(device),
            )
            for batch in batches
        ]
        learner.forward_backward(batches, counts["loss_tokens"])
        samples = selected_samples(self._groups(1))
        expected = plain.gradient(samples, old=earlier(samples, 0), reference=earlier(samples, 1))
        template = "With clipped ratios and a KL term, the gradient differs by {} of its norm"
        return within(relative_error(dict(applied_gradient(learner)), expected), self._rounding.gradient, template)

    def loss_variants(self) -> Finding:
        if not (variants := self._variants()):
            return found("passed", "The config has the default loss.")
        template = f"Under {', '.join(variants)}, the gradient differs by {{}} of its norm"
        return within(self._variant_error(self._groups(1)), self._rounding.gradient, template)

    def episode_gradients(self) -> Finding:
        """Put a reply between two turns of equal length, so that no episode's mean log-ratio lies near a bound."""
        groups = self._groups(1)
        for sample in samples_of(groups):
            if turn := (sample.sampled_tokens - 1) // 2:
                sample.turns = [Turn(turn, reply_tokens=sample.sampled_tokens - 2 * turn), Turn(turn)]
        template = "On episodes of two turns, the gradient differs by {} of its norm"
        finding = within(self._variant_error(groups), self._rounding.gradient, template)
        if finding.is_failure and not self._rank.config.environment.name:
            return found("warning", finding.message, f"That matters only under environment.name. {EPISODE_FIX}")
        return finding

    def clipping(self) -> Finding:
        learner, plain = self._start(LINEAR_ADAM | {"optimizer.clip_norm": SMALL_CLIP_NORM})
        batches, counts = learner.dispatch(self._groups(1))
        learner.forward_backward(batches, counts["loss_tokens"])
        expected_names = plain.weights()
        norm = total_norm({name: tensor for name, tensor in applied_gradient(learner) if name in expected_names})
        template = (
            f"Under optimizer.clip_norm={SMALL_CLIP_NORM:g}, the applied gradient's norm has a relative error of {{}}"
        )
        return within(abs(norm / SMALL_CLIP_NORM - 1), self._rounding.grad_norm, template)

    def optimizer(self) -> Finding:
        learner, plain = self._start(ADAMW)
        adamw, start = self._config(ADAMW).optimizer, plain.weights()
        betas = adamw.beta1, adamw.beta2
        optimizer = torch.optim.AdamW(plain.model.parameters(), 0, betas, adamw.epsilon, adamw.weight_decay)
        for step in (1, 2):
            optimizer.param_groups[0]["lr"] = learner.update(step, self._groups(step))["learning_rate"]
            plain.gradient(selected_samples(self._groups(step)))
            optimizer.step()
        error = relative_error(_moves(start, self._weights(learner, plain)), _moves(start, plain.weights()))
        return within(error, self._rounding.grad_norm, "Against torch's AdamW, two updates have a relative error of {}")

    def checkpoint(self) -> Finding | None:
        job, keys = self._rank.job, {"system.checkpoint_last": True}
        config, folder = self._config(keys), RunFolder(self._rank.folder.path / "saved")
        if not job.trains:
            checkpoints = Checkpoints(config, folder, job, learner=None)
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
        template = "The weights came back bit for bit, and the next update has a relative error of {}"
        if step != 1 or not _are_equal(restored, before):
            return found("failed", "The weights did not come back as they were saved.")
        return within(error, self._rounding.gradient, template)

    def _variants(self) -> dict[str, Any]:
        config = self._rank.config
        variants = {key: config.value(key) for key, default in DEFAULT_LOSS.items() if config.value(key) != default}
        if not config.loss.kl_weight:
            variants = {key: value for key, value in variants.items() if key not in KL_KEYS}
        return variants

    def _variant_error(self, groups: list[Group]) -> float:
        """Use the config's variants, with bounds and a cap that act on some tokens and not on others."""
        acting = {"loss.importance_bounds": (0.5, 2), "loss.kl_cap": 0.9}
        variants = {key: acting.get(key, value) for key, value in self._variants().items()}
        learner, plain = self._start(LATER_UPDATE | variants)

        def logprobs(samples: Sequence[Sample]) -> dict[str, Tensor]:
            now = plain.score(samples)
            old = now + _log_ratios(samples, 0)
            return {"old": old, "engine": old + _log_ratios(samples, 1), "reference": now + _log_ratios(samples, 2)}

        def as_later_update(batch: MicroBatch) -> MicroBatch:
            old, engine, reference = (values.to(self._rank.job.device) for values in logprobs(batch.samples).values())
            return replace(batch, old_logprobs=old, engine_logprobs=engine, reference_logprobs=reference)

        batches, counts = learner.dispatch(groups)
        learner.forward_backward(list(map(as_later_update, batches)), counts["loss_tokens"])
        samples = selected_samples(groups)
        return relative_error(dict(applied_gradient(learner)), plain.gradient(samples, **logprobs(turns_of(samples))))

    def _config(self, keys: dict[str, Any]) -> Config:
        # Lag would need the importance mask, and no check of the trainer generates anything.
        return changed(self._rank.config, COMMON | DEFAULT_LOSS | {"rollout.max_lag": 0, "rollout.segments": 1} | keys)

    def _start(self, keys: dict[str, Any]) -> tuple[Learner, PlainModel]:
        rank = replace(self._rank, config=self._config(keys))
        return start_learner(rank, guard=None), PlainModel(rank.model_folder, rank.config)

    def _groups(self, step: int) -> list[Group]:
        return synthetic_groups(self._rank.config, self._rank.model_folder, step)

    def _weights(self, learner: Learner, plain: PlainModel) -> Weights:
        """Copy the trainer's whole weights, and check their names and shapes."""
        like = stored_tensors(plain.model)
        stacked = StackedWeights(learner.trainer.weights(), like, torch.device("cpu"))
        return {matrix: view.clone() for name in like for matrix, view in checkpoint_views(name, stacked(name))}

    def _wrong_shards(self, learner: Learner, plain: PlainModel) -> list[str]:
        """Name the tensors of which this rank's `sharded_weights` are not its rows of the plain model's."""
        if not isinstance(learner.trainer, ShardedTrainer):
            return []
        sharded, expected, wrong = learner.weights(), plain.weights(), []
        for name, whole in stored_tensors(plain.model).items():
            for rows in local_rows(name, sharded.shard(name), whole.shape, self._rank.layout, self._rank.job.rank):
                expected_rows = expected[rows.name][rows.first_row : rows.first_row + len(rows.view)]
                if not torch.equal(rows.view.cpu(), expected_rows):
                    wrong.append(rows.name)
        return wrong


def _log_ratios(samples: Sequence[Sample], shift: int) -> Tensor:
    """Give each completion a mean of −0.9, 0 or 0.9, and its tokens ±0.4 about that. None lies near a bound."""
    values: list[float] = []
    for sample in samples:
        ids = sample.completion.token_ids
        mean, (pairs, odd) = 0.9 * ((ids[0] + shift * len(ids)) % 3 - 1), divmod(len(ids), 2)
        values += [mean + 0.4, mean - 0.4] * pairs
        if odd:
            values.append(mean)
    return torch.tensor(values)


def _mismatch(actual: Tensor, expected: Tensor) -> float:
    return (actual.cpu() - expected).abs().mean().item()


def _largest(errors: list[float]) -> float:
    """Return the maximum. Python's `max` could lose a NaN."""
    return torch.tensor(errors).max().item()


def _moves(before: Weights, after: Weights) -> Weights:
    return {name: after[name] - tensor for name, tensor in before.items()}


def _are_equal(actual: Weights, expected: Weights) -> bool:
    return all(torch.equal(actual[name], tensor) for name, tensor in expected.items())
