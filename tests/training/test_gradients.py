"""Raw gradients against a plain implementation. Adam would hide a constant factor."""

import json
from dataclasses import replace

import pytest
import torch

from reasoning_grpo.training.fsdp import logprobs
from tests import miniature, plain
from tests.processes import on_ranks
from tests.training.parity import assert_lag_is_judged_by_the_probes, assert_same_gradient, assert_same_updates


@pytest.mark.parametrize("kind", miniature.TRAINABLE)
def test_every_architecture(models, job, kind):
    assert_same_gradient(models(kind), job, plain.ragged_groups())


@pytest.mark.parametrize(
    "setting",
    [
        *(f"system.micro_batch_tokens={budget}" for budget in (1, 25, 200, 100_000)),
        "system.skip_zero_advantage=false",
        "system.activation_checkpointing=true",
        "loss.kl_weight=0.3",
    ],
)
def test_any_setting(models, job, setting):
    assert_same_gradient(models(), job, plain.ragged_groups(), setting)


@pytest.mark.slow
def test_compiled(models, job):
    assert_same_gradient(models(), job, plain.ragged_groups(), "system.compile=true")


def test_logits_in_many_chunks(models, job, monkeypatch):
    for limit in ("CPU_CHUNK_LOGITS", "DEVICE_CHUNK_LOGITS"):
        monkeypatch.setattr(logprobs, limit, 7 * miniature.VOCABULARY)
    assert_same_gradient(models(), job, plain.ragged_groups())


def test_bfloat16_under_fsdp(models, job):
    assert_same_gradient(models(), replace(job, dtype=torch.bfloat16), plain.ragged_groups(), tolerance=0.08)


def test_the_comparison_notices_a_small_error(models, job, monkeypatch):
    monkeypatch.setattr(plain, "loss", lambda *args, loss=plain.loss, **options: loss(*args, **options) * 1.001)
    with pytest.raises(AssertionError):
        assert_same_gradient(models(), job, plain.ragged_groups())


@pytest.mark.slow
def test_whole_updates(models, job):
    assert_same_updates(models(), job)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_the_guard_under_lag(models, job, dtype, tolerance):
    assert_lag_is_judged_by_the_probes(models(), replace(job, dtype=dtype), tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_hybrid_sharding_and_expert_parallelism_on_four_ranks(models, tmp_path):
    on_ranks(
        4,
        "tests.training.four_ranks",
        *map(models, ["qwen3_moe", "qwen3_moe_8", "deepseek_v3", "deepseek_v3_fp8", "mixtral"]),
        tmp_path,
    )


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_two_ranks_and_six_whose_rows_divide_unevenly(models, tmp_path):
    """The same launches show that a trainer receives no more in a larger job."""
    two, six = tmp_path / "two.json", tmp_path / "six.json"
    on_ranks(2, "tests.training.parity", two, *map(models, ["llama", "qwen3_moe", "qwen3_untied", "deepseek_v3"]))
    on_ranks(6, "tests.training.six_ranks", six, *map(models, ["llama", "deepseek_v3", "deepseek_v3_fp8"]))
    small, large = json.loads(two.read_text()), json.loads(six.read_text())
    assert 0 < max(large[1:]) < 1.1 * small[1]
    assert large[0] > 3 * small[0]  # the first rank keeps the records, so it does get every group
