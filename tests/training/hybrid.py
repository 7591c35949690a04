"""As a program, one of four ranks: two copies of the model in two shards each."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import join_job
from tests import plain
from tests.training.parity import assert_same_gradient, assert_same_updates, make_trainer

HYBRID = ("system.ranks=4", "system.shard_ranks=2")


def assert_fp8_is_scaled(folder, job):
    stored = load_file(folder / "model.safetensors")
    _, trainer = make_trainer(folder, job)
    for name, tensor in trainer.weights():
        expected = stored[name].float()
        if f"{name}_scale_inv" in stored:
            expected *= torch.kron(stored[f"{name}_scale_inv"], torch.ones(24, 32))[: len(tensor), : tensor.shape[1]]
        assert torch.equal(tensor, expected), name


def assert_only_a_shard_is_held(folder, job):
    _, trainer = make_trainer(folder, job, *HYBRID)
    for parameter in trainer.policy.parameters():
        assert len(parameter.to_local()) <= -(-len(parameter) // 2)
    for name, tensor in trainer.weights():
        if ".experts." in name:  # a view of one expert's two matrices at most, never of the layer's
            assert tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes


if __name__ == "__main__":
    experts, fp8 = map(Path, sys.argv[1:])
    with join_job(SystemConfig(precision="fp32")) as own_job:
        assert_same_gradient(experts, own_job, plain.ragged_groups(), *HYBRID)
        assert_same_updates(experts, own_job, *HYBRID)
        assert_same_gradient(experts, own_job, plain.ragged_groups())  # three experts, so one rank holds none
        assert_only_a_shard_is_held(experts, own_job)
        assert_fp8_is_scaled(fp8, own_job)
