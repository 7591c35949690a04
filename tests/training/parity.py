"""Compares the trainer with the plain implementation. As a program, it is one of several ranks."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import join_job
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.distributed.shards import whole
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.distributed.weight_sync import WeightSync
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.launch.stages import rank_context, start_learner
from reasoning_grpo.models.weights import Rows, checkpoint_tensors, checksummed
from reasoning_grpo.records import Completion, Sample
from reasoning_grpo.training.dither import dither
from reasoning_grpo.training.guard import Guard
from tests import plain
from tests.distributed.traffic import note_traffic


def make_learner(folder, job, *overrides):
    config = load_config("tiny", ["division=open", "rollout.temperature=0.7", f"system.ranks={job.ranks}", *overrides])
    rank = rank_context(config, None, folder, job)
    return config, start_learner(rank, Guard.of(config.rollout, job.precision))


def raw_gradient(learner, groups):
    """Leaves it in the parameters. Returns the metrics."""
    batches, counts = learner.dispatch(groups)
    gradient = learner.forward_backward(batches, counts["loss_tokens"])
    return learner.metrics(batches, gradient, counts["loss_tokens"])


def synced(folder, job, learner, load=None, engine=EngineLayout(), bucket_mib=0.04):  # noqa: B008
    """What the real sync hands to this rank's engine. `load` stands for the engine."""
    received, checksums = {}, {}
    plan = plan_transfers(folder, replace(learner._layout, engine=engine), job.dtype, bucket_mib)

    def receive(stream):
        if load:
            return load(stream)
        received.update((name, tensor.to("cpu", copy=True)) for name, tensor in checksummed(stream, checksums))
        return checksums

    WeightSync(job, plan).run(learner.weights(), learner.version, receive)
    return received


def computed_once(job, function):
    """The plain implementation costs more than the trainer, so the ranks share rank 0's result."""
    return job.everyone.broadcast(function() if job.is_main else None, range(job.ranks))


def assert_same_gradient(folder, job, groups, *overrides, tolerance=2e-5):
    def move(model):
        if config.loss.kl_weight:  # at the starting model the KL term has no gradient
            with torch.no_grad():
                model.model.norm.weight.mul_(1.3)

    def plain_gradient():
        move(model := plain.load(folder))
        loss = plain.loss(model, groups, config, start=plain.load(folder) if config.loss.kl_weight else None)
        loss.backward()
        return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}

    config, learner = make_learner(folder, job, *overrides)
    policy = learner.trainer.policy
    move(policy.model)
    expected_loss, expected = computed_once(job, plain_gradient)

    metrics = raw_gradient(learner, groups)
    assert abs(metrics["loss"] - expected_loss) < tolerance
    ours = {name: policy.as_stored(name, one.grad) for name, one in policy.model.named_parameters()}
    assert ours.keys() == expected.keys()  # so a tie is kept, and none is made
    for name, gradient in expected.items():
        error = (whole(ours[name]).cpu() - gradient).norm()
        assert error <= tolerance * gradient.norm() + 1e-7, (name, error, gradient.norm(), overrides)


def assert_same_updates(folder, job, *overrides):
    """Two steps of two updates each, with warm-up, decay and both kinds of clipping."""
    config, learner = make_learner(
        folder,
        job,
        *("optimizer.learning_rate=0.02", "optimizer.warmup_steps=2", "optimizer.updates_per_step=2"),
        *("optimizer.weight_decay=0.1", "optimizer.clip_norm=0.1", "optimizer.epsilon=1e-4"),
        *("rollout.max_logprob_gap=100", *overrides),
    )
    groups = plain.ragged_groups()

    def plain_updates():
        model, old, norms = plain.load(folder), plain.load(folder), []
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, eps=1e-4)
        for rate in (0.01, 0.02):
            optimizer.param_groups[0]["lr"] = rate
            old.load_state_dict(model.state_dict())
            for _ in range(2):
                optimizer.zero_grad()
                plain.loss(model, groups, config, old=old).backward()
                norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
                optimizer.step()
        return norms[::2], checkpoint_tensors(model)

    first_norms, expected = computed_once(job, plain_updates)
    for step, norm in enumerate(first_norms, 1):
        assert norm > 0.1
        assert abs(learner.update(step, groups)["grad_norm"] / norm - 1) < 1e-3
    torch.testing.assert_close(synced(folder, job, learner), expected, atol=1e-4, rtol=0)


VARIANTS = {
    "gspo": [
        *("loss.objective=gspo", "loss.aggregation=sequence_mean", "loss.clip_low=0.02", "loss.clip_high=0.02"),
        *("loss.importance_mask=token", "loss.importance_bounds=[0.5,2]"),
    ],
    "cispo": [
        *("loss.objective=cispo", "loss.aggregation=constant", "loss.mask_truncated=true"),
        *("loss.importance_mask=sequence", "loss.importance_bounds=[0.3,0.7]"),
    ],
    "custom": ["loss.objective=tests.training.objectives:with_a_bonus", "loss.kl_weight=0.3", "loss.kl_cap=0.01"],
}


def assert_same_variant(folder, job, variant, *overrides):
    """Make two updates, so that the second has ratios other than 1. The completions of 30 tokens are truncated."""
    settings = ["optimizer.learning_rate=0.02", "optimizer.epsilon=1e-2", "optimizer.weight_decay=0.1"]
    settings += ["optimizer.updates_per_step=2", "optimizer.clip_norm=1e9", "optimizer.freeze_routers=true"]
    settings += ["rollout.max_logprob_gap=100", "rollout.max_new_tokens=30"]
    config, learner = make_learner(folder, job, *settings, *VARIANTS[variant], *overrides)
    groups = plain.ragged_groups()
    groups[1].selected.pop(0)  # it is longer than that limit
    truncated = groups[1].selected[-1]
    truncated.completion = replace(truncated.completion, finished=False)

    model, start = plain.load(folder), plain.load(folder)
    trained = [weight for name, weight in model.named_parameters() if not name.endswith("mlp.gate.weight")]
    optimizer, first = torch.optim.AdamW(trained, lr=0.02, weight_decay=0.1, eps=1e-2), None
    for _ in range(2):
        optimizer.zero_grad()
        (loss := plain.loss(model, groups, config, start=start, old=start)).backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in trained])
        first = first or {"loss": loss.item(), "grad_norm": norm.item()}
        optimizer.step()

    metrics, weights = learner.update(1, groups), dict(learner.trainer.weights())
    assert {name: metrics[name] for name in first} == pytest.approx(first, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(weights, checkpoint_tensors(model), atol=2e-5, rtol=0)
    for name, tensor in checkpoint_tensors(start).items():
        assert not name.endswith(".gate.weight") or torch.equal(weights[name], tensor), name
    return metrics


def assert_same_mini_batches(folder, job, *overrides):
    """Four groups of three, in three parts. So one group is divided, and the last part is all dropped."""
    settings = ["optimizer.learning_rate=0.02", "optimizer.epsilon=1e-4", "rollout.max_logprob_gap=100"]
    settings += ["optimizer.mini_batches=3", "optimizer.updates_per_step=2", "selection.group_size=3"]
    config, learner = make_learner(folder, job, *settings, *overrides)
    ragged = plain.ragged_groups()
    first, last, dropped = ragged[1], ragged[4], ragged[3]
    start = replace(last, selected=last.selected[:1])
    rest = replace(last, selected=last.selected[1:])
    model, old = plain.load(folder), plain.load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0, eps=1e-4)
    for part in ([first, start], [rest]) * 2:
        optimizer.zero_grad()
        plain.loss(model, part, config, old=old).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    metrics = learner.update(1, [first, last, dropped, dropped] if job.is_main else [])
    assert metrics["clip_fraction"] > 0
    torch.testing.assert_close(dict(learner.trainer.weights()), checkpoint_tensors(model), atol=2e-4, rtol=0)


def assert_dither_follows_the_element(folder, job, *overrides):
    """Whatever the layout, the master weights are those that one process draws, and round to the published ones."""
    published = {name: one.bfloat16() for name, one in checkpoint_tensors(plain.load(folder)).items()}

    def read_on_the_grid(_, wanted):
        for name, view, first in wanted:
            view.copy_(published[name][first : first + len(view)])

    config = load_config("tiny", ["division=open", "seed=5", f"system.ranks={job.ranks}", *overrides])
    rank = rank_context(config, None, folder, replace(job, dtype=torch.bfloat16))
    for name, master in start_learner(rank, None, read_on_the_grid).trainer.weights():
        expected = published[name].float()
        is_frozen = config.optimizer.freeze_routers and name.endswith(".gate.weight")
        if "e_score_correction_bias" not in name and not is_frozen:  # the bias is never trained, and is used in fp32
            dither(Rows(name, expected), seed=5)
        assert torch.equal(master, expected), name
        assert torch.equal(master.bfloat16(), published[name]), name


def probe_of(model, completions=([8, 9, 10], [11, 12], [13], [9, 9])):
    values = plain.logprobs(model, [([1, 5], ids) for ids in completions], 0.7)
    return [Sample([1, 5], Completion(ids, own.tolist(), False)) for ids, own in zip(completions, values, strict=True)]


def assert_lag_is_judged_by_the_probes(folder, job, *overrides, tolerance=1e-5):
    """The groups come from the starting weights. Of five engines, the last is an update late in step 4."""
    settings = ["rollout.max_lag=3", "optimizer.learning_rate=0.01"]
    _, learner = make_learner(folder, job, *settings, *overrides)
    engine, probes = plain.load(folder), []
    sampled = [(sample.completion.token_ids, sample.completion.logprobs) for sample in probe_of(engine)]
    groups = [plain.group(0, [1, 5], sampled, [1.0, -1.0, 0.5, -0.5])]
    for step in (1, 2, 3, 4):
        published = checkpoint_tensors(engine)
        for name, tensor in synced(folder, job, learner).items():
            published[name].copy_(tensor)
        probes.append(probe_of(engine))
        if step < 4:
            metrics = learner.update(step, groups, [probes[-1]] * 5)
            assert metrics["logprob_gap"] < tolerance
            assert (metrics["lag_gap"] > 0.1) == (step > 1), metrics
    before = synced(folder, job, learner)
    with pytest.raises(RunFailed, match=r"Step 4: .* not running the trainer's model"):
        learner.update(4, groups, [*[probes[-1]] * 4, probes[-2]])
    torch.testing.assert_close(synced(folder, job, learner), before, atol=0, rtol=0)


def assert_a_small_model_is_reduced_once(folder, job):
    def collectives(*settings):
        _, learner = make_learner(folder, job, *settings)
        batches, _ = learner.dispatch(plain.ragged_groups())
        with torch.profiler.profile() as profile:
            learner.forward_backward(batches, 1)
        return sum(event.name.startswith("c10d::") for event in profile.events())

    many, one = "system.micro_batch_tokens=20", "system.micro_batch_tokens=9999"
    assert collectives(many) == collectives(one) < collectives(many, "system.keep_gathered=false") / 2
    copies = ["system.shard_ranks=1", "system.keep_gathered=false"]
    assert collectives(many, *copies) == collectives(one, *copies)


def assert_a_custom_trainer_can_sync_shards(folder, job):
    """Its `weights` fails if it is called, and each rank's engine gets its own experts only."""
    _, learner = make_learner(folder, job, "system.trainer=tests.training.faulty_trainers:Sharded")
    assert learner._layout.shards == job.ranks
    engine = EngineLayout(job.ranks, expert_parallel=True)
    expected = checkpoint_tensors(plain.load(folder), partial(engine.own_experts, job.rank))
    torch.testing.assert_close(synced(folder, job, learner, engine=engine), expected, atol=0, rtol=0)


def main(traffic, *folders):
    with join_job(SystemConfig(precision="fp32")) as job:
        groups, first = plain.ragged_groups(), Path(folders[0])
        for folder in folders:
            assert_same_gradient(Path(folder), job, groups)
        for budget in (1, 40, 200):
            assert_same_gradient(first, job, groups, f"system.micro_batch_tokens={budget}")
        assert_same_gradient(first, job, groups[::-1], "loss.kl_weight=0.3", "system.micro_batch_tokens=200")
        assert_same_gradient(first, job, groups, "system.activation_checkpointing=true")
        # One sample in all, so a rank holds only filler; then a rank whose sample has no advantage.
        lopsided = [plain.group(0, [5] * 90, [([6] * 99, [-3.0] * 99), ([7], [-3.0])], [1.0, 0.0])]
        for skip in ("true", "false"):
            assert_same_gradient(first, job, lopsided, f"system.skip_zero_advantage={skip}")
        for folder in folders[:2]:
            assert_same_updates(Path(folder), job)
            assert_lag_is_judged_by_the_probes(Path(folder), job)
            assert_same_mini_batches(Path(folder), job)
            assert_dither_follows_the_element(Path(folder), job)
        assert_same_gradient(first, job, groups, "system.shard_ranks=1", "system.micro_batch_tokens=40")
        for folder in folders[:2]:
            assert_same_gradient(
                Path(folder), job, groups, "system.keep_gathered=false", "system.micro_batch_tokens=40"
            )
        assert_same_updates(Path(folders[1]), job, "system.keep_gathered=false")
        for variant, budget in zip(VARIANTS, (20, 40, 9999), strict=True):
            assert_same_variant(Path(folders[1]), job, variant, f"system.micro_batch_tokens={budget}")
        assert_a_small_model_is_reduced_once(first, job)
        assert_a_custom_trainer_can_sync_shards(Path(folders[1]), job)
        note_traffic(first, job, Path(traffic))


if __name__ == "__main__":
    main(*sys.argv[1:])
