"""As a program, one of four ranks, under hybrid sharding and under expert parallelism."""

import resource
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.channel import TIMEOUT
from reasoning_grpo.distributed.job import join_job
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.distributed.shards import gathered_weights, whole
from reasoning_grpo.distributed.transfer_plan import plan_transfers
from reasoning_grpo.models.weights import checkpoint_tensors, holds_experts
from reasoning_grpo.models.writing import export_model, saved_weights
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.saving import Checkpoints
from reasoning_grpo.records import Progress
from reasoning_grpo.training.fsdp.experts import ParallelExperts
from tests import plain
from tests.training.parity import (
    assert_dither_follows_the_element,
    assert_lag_is_judged_by_the_probes,
    assert_same_gradient,
    assert_same_mini_batches,
    assert_same_updates,
    assert_same_variant,
    make_learner,
    raw_gradient,
    synced,
)

HYBRID = "system.shard_ranks=2"
TWO_BY_TWO, FOUR_BY_ONE = "system.expert_ranks=2", "system.expert_ranks=4"
IN_TURN = "system.keep_gathered=false", "system.micro_batch_tokens=100"


def assert_fp8_is_scaled(folder, job, *layout):
    stored = load_file(folder / "model.safetensors")
    for name, tensor in synced(folder, job, make_learner(folder, job, *layout)[1]).items():
        expected = stored[name].float()
        if f"{name}_scale_inv" in stored:
            expected *= torch.kron(stored[f"{name}_scale_inv"], torch.ones(24, 32))[: len(tensor), : tensor.shape[1]]
        assert torch.equal(tensor, expected), name


def assert_only_a_shard_is_held(folder, job):
    for layout, parts in ((HYBRID, 2), (TWO_BY_TWO, 4)):
        _, learner = make_learner(folder, job, layout)
        assert all(one.to_local().numel() * parts == one.numel() for one in learner.trainer.policy.parameters())


def assert_an_engine_gets_its_own_experts_only(folder, job, *layout):
    _, learner = make_learner(folder, job, *layout)
    for engine in (EngineLayout(4, True), EngineLayout(2, True), EngineLayout(2)):
        expected = checkpoint_tensors(plain.load(folder).to(job.dtype), partial(engine.own_experts, job.rank))
        torch.testing.assert_close(synced(folder, job, learner, engine=engine), expected, atol=0, rtol=0)


def assert_weights_are_gathered_a_few_experts_at_a_time(folder, job, *layout):
    _, learner = make_learner(folder, job, *layout)
    expected = checkpoint_tensors(plain.load(folder))
    torch.testing.assert_close(dict(learner.trainer.weights()), expected, atol=0, rtol=0)
    name, stacked = next(pair for pair in learner.trainer.sharded_weights().items() if holds_experts(pair[0]))
    two_experts = 2 * stacked.nbytes // len(stacked)
    for matrix, tensor in gathered_weights(name, stacked, learner.trainer._layout, two_experts):
        assert torch.equal(tensor, expected[matrix])
        assert tensor.untyped_storage().nbytes() <= two_experts


def assert_a_rank_may_receive_no_token(folder, job, scratch):
    """The router's bias sends every token to experts 0 and 1."""
    lopsided = scratch / f"lopsided-{job.rank}"
    tensors = load_file(shutil.copytree(folder, lopsided) / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][:2] = 100
    save_file(tensors, lopsided / "new.safetensors", metadata={"format": "pt"})
    (lopsided / "new.safetensors").replace(lopsided / "model.safetensors")
    for layout in (TWO_BY_TWO, FOUR_BY_ONE):
        assert_same_gradient(lopsided, job, plain.ragged_groups(), layout, *IN_TURN)
        _, learner = make_learner(lopsided, job, layout)
        assert raw_gradient(learner, plain.ragged_groups())["expert_imbalance"] == 2


def assert_few_waits(folder, job):
    """A bucket takes one gather, a recomputation exchanges no counts, and each group has our time limit."""
    _, learner = make_learner(folder, job, TWO_BY_TWO, "system.activation_checkpointing=true")
    plan = plan_transfers(folder, learner.trainer._layout, job.dtype, 64)
    with patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gathers:
        synced(folder, job, learner, bucket_mib=64)
    assert 0 < gathers.call_count <= sum(isinstance(one, list) for one in plan.transfers) < len(plan.names) / 8
    with patch.object(ParallelExperts, "counts", autospec=True, side_effect=ParallelExperts.counts) as counts:
        raw_gradient(learner, plain.ragged_groups()[-1:])
    assert counts.call_count == 2  # one for each layer
    for mesh in learner.trainer._layout.meshes("cpu"):
        assert {group._get_backend(job.device).options._timeout for group in mesh.get_all_groups()} == {TIMEOUT}


def assert_checkpoints_cross_layouts(folder, job, scratch):
    settings = ["system.checkpoint_every=1", "rollout.max_logprob_gap=100"]
    run, saved = RunFolder(scratch / "run"), None
    for step, layout in enumerate(([HYBRID], [TWO_BY_TWO], [FOUR_BY_ONE], [HYBRID, TWO_BY_TWO], []), 1):
        config, learner = make_learner(folder, job, *settings, *layout)
        checkpoints = Checkpoints(config, run, job, learner)
        assert checkpoints.restore().step == step - 1
        if saved:
            torch.testing.assert_close(
                {name: whole(one) for name, one in learner.trainer.state().items()}, saved, atol=0, rtol=0
            )
        learner.update(step, plain.ragged_groups())
        checkpoints.save_last(Progress(step))
        saved = {name: whole(one).clone() for name, one in learner.trainer.state().items()}
        if layout == [TWO_BY_TWO]:
            (exported := scratch / f"export-{job.rank}").mkdir()
            export_model(saved_weights(run.checkpoints.published()[-1]), folder, exported, "float32")
            torch.testing.assert_close(
                checkpoint_tensors(plain.load(exported)), synced(folder, job, learner), atol=0, rtol=0
            )


if __name__ == "__main__":
    three_experts, eight_experts, deepseek, fp8, mixtral, scratch_folder = map(Path, sys.argv[1:])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, most_files))  # too few for the sockets below
    with join_job(SystemConfig(precision="fp32")) as own_job:
        groups = plain.ragged_groups()
        assert_same_gradient(three_experts, own_job, groups, HYBRID, *IN_TURN)
        assert_same_updates(three_experts, own_job, HYBRID)
        assert_same_gradient(three_experts, own_job, groups)  # so one rank holds none
        assert_an_engine_gets_its_own_experts_only(three_experts, own_job)
        assert_only_a_shard_is_held(eight_experts, own_job)
        for keys in ([], [TWO_BY_TWO], [FOUR_BY_ONE], [HYBRID, TWO_BY_TWO]):
            assert_fp8_is_scaled(fp8, own_job, *keys)
            assert_an_engine_gets_its_own_experts_only(eight_experts, own_job, *keys)
            assert_weights_are_gathered_a_few_experts_at_a_time(eight_experts, own_job, *keys)
        assert_weights_are_gathered_a_few_experts_at_a_time(three_experts, own_job)
        for keys in ([TWO_BY_TWO], [FOUR_BY_ONE, *IN_TURN], [HYBRID, TWO_BY_TWO, *IN_TURN]):
            for model in (eight_experts, deepseek):
                assert_same_gradient(model, own_job, groups, *keys)
        assert_same_updates(eight_experts, own_job, FOUR_BY_ONE)
        assert_same_updates(eight_experts, own_job, HYBRID, TWO_BY_TWO, *IN_TURN)
        for key in ("loss.kl_weight=0.3", "system.activation_checkpointing=true"):
            assert_same_gradient(deepseek, own_job, groups, TWO_BY_TWO, key, *IN_TURN)
            assert_same_gradient(deepseek, own_job, groups[-1:], TWO_BY_TWO, key)  # two ranks have only filler
        assert_same_updates(mixtral, own_job, TWO_BY_TWO)
        assert_same_variant(deepseek, own_job, "gspo", HYBRID, TWO_BY_TWO, *IN_TURN)
        assert_lag_is_judged_by_the_probes(deepseek, own_job, TWO_BY_TWO)
        assert_same_mini_batches(eight_experts, own_job, HYBRID, TWO_BY_TWO, *IN_TURN)
        for model, keys in ((deepseek, [TWO_BY_TWO]), (mixtral, [FOUR_BY_ONE]), (three_experts, [HYBRID])):
            assert_dither_follows_the_element(model, own_job, *keys)
        assert_few_waits(eight_experts, own_job)
        assert_a_rank_may_receive_no_token(deepseek, own_job, scratch_folder)
        assert_checkpoints_cross_layouts(deepseek, own_job, scratch_folder)
        assert_same_gradient(deepseek, replace(own_job, dtype=torch.bfloat16), groups, TWO_BY_TWO, tolerance=0.3)
        assert_an_engine_gets_its_own_experts_only(eight_experts, replace(own_job, dtype=torch.bfloat16), TWO_BY_TWO)
