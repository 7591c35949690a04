"""The guard's limit, and what it is applied to."""

import pytest

from reasoning_grpo.config.schema import RolloutConfig
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.training.guard import Guard
from tests.training.parity import make_learner
from tests.training.test_trainer import honest_group, snapshot

FP8_CACHE = {"attn": "fp8"}


@pytest.mark.parametrize(
    ("precision", "is_moe", "lowered", "limit"),
    [
        ("fp32", False, {}, 0.001),
        ("fp32", True, {}, 0.001),
        ("fp32", False, {"attn": "bfloat16"}, 0.1),
        ("bfloat16", False, {}, 0.1),
        ("bfloat16", True, {}, 0.25),
        ("bfloat16", False, {"linear": "fp8"}, 0.2),
        ("bfloat16", True, {"linear": "fp8", "attn": "fp8"}, 0.5),
    ],
)
def test_the_limit_follows_the_model_and_the_engines_precision(precision, is_moe, lowered, limit):
    guard = Guard.of(RolloutConfig(), precision, is_moe, lowered)
    guard.check_mismatch(1, 0.99 * limit)
    with pytest.raises(RunFailed, match=f"the limit of {limit:g} "):
        guard.check_mismatch(1, 1.01 * limit)
    assert Guard.of(RolloutConfig(max_logprob_gap=0.03), precision, is_moe, lowered).mismatch_limit == 0.03


@pytest.mark.parametrize("lowered", [FP8_CACHE, {"linear": "fp8"}, {}])
def test_a_quantized_cache_is_named_as_a_cause(lowered):
    with pytest.raises(RunFailed) as failure:
        Guard.of(RolloutConfig(), "bfloat16", engine_precisions=lowered).check_mismatch(1, 5)
    assert ("kv_cache_dtype" in str(failure.value)) == (lowered == FP8_CACHE)


def spiked_step(models, job, spike):
    """Return four mini-batches of five tokens. The engine's log-prob is off for one token of the last."""
    _, learner = make_learner(models(), job, "optimizer.mini_batches=4", "selection.group_size=2")
    groups = [honest_group(models(), [1.0, -1.0]) for _ in range(4)]
    groups[-1].samples[0].completion.logprobs[0] += spike
    return learner, groups


def test_a_spike_that_is_large_only_for_its_mini_batch_ends_no_run(models, job):
    learner, groups = spiked_step(models, job, spike=0.01)
    assert learner.update(1, groups)["logprob_gap"] == pytest.approx(0.01 / 20, rel=0.02)


def test_a_fault_in_the_last_mini_batch_stops_the_first_update(models, job):
    learner, groups = spiked_step(models, job, spike=0.03)
    before = snapshot(learner)
    with pytest.raises(RunFailed, match=r"differ by 0\.0015 nats"):
        learner.update(1, groups)
    assert snapshot(learner).equal(before)


@pytest.mark.slow
def test_routers_and_fp8_widen_the_limit(quick_cli, benchmark_file, models, tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(Guard, "check_mismatch", lambda guard, *_: limits.append(guard.mismatch_limit))
    engine = ["system.engine=tests.rollout.faulty_engines:Quantised", "system.engine_options.kv_cache_dtype=fp8"]
    quick_cli(
        "run", benchmark_file, f"model.name={models('qwen3_moe')}", *engine, "max_steps=1", f"output_dir={tmp_path}"
    )
    assert limits == [0.5]
