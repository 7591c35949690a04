import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.shards import whole
from reasoning_grpo.distributed.timer import PhaseTimer
from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.launch.stages import rank_context, start_learner
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.tools.bench.measurement import initial_weights
from tests import plain
from tests.miniature import EOS
from tests.training.parity import make_learner, probe_of, synced

PROMPT = [1, 5, 6, 7]


def honest_group(folder, advantages, completions=([8, 9, EOS], [10, EOS])):
    values = plain.logprobs(plain.load(folder), [(PROMPT, ids) for ids in completions], 0.7)
    return plain.group(0, PROMPT, list(zip(completions, [one.tolist() for one in values], strict=True)), advantages)


def snapshot(learner):
    return torch.cat([whole(parameter).detach().flatten() for parameter in learner.trainer.policy.parameters()])


def test_a_small_step_moves_fp32_masters_under_bfloat16(models, job):
    _, learner = make_learner(models(), replace(job, dtype=torch.bfloat16), "optimizer.learning_rate=1e-6")
    before = snapshot(learner)
    learner.update(1, [honest_group(models(), [1.0, -1.0])])
    assert before.dtype == torch.float32
    assert {value.dtype for state in learner.trainer.optimizer.state.values() for value in state.values()} == {
        torch.float32
    }
    assert (snapshot(learner) != before).float().mean() > 0.9
    assert {tensor.dtype for tensor in synced(models(), replace(job, dtype=torch.bfloat16), learner).values()} == {
        torch.bfloat16
    }


def test_the_closing_token_has_a_gradient_though_it_is_also_the_pad(models, job):
    _, learner = make_learner(models(), job)
    metrics = learner.update(1, [honest_group(models(), [1.0, 0.0], completions=([EOS], [9]))])
    assert metrics["grad_norm"] > 0.1
    assert (metrics["loss_tokens"], metrics["skipped_samples"]) == (2, 1)


def test_with_every_group_dropped_the_gap_is_measured_and_the_weights_stay(models, job):
    _, learner = make_learner(models(), job, "rollout.max_logprob_gap=1")
    learner.update(1, [honest_group(models(), [1.0, -1.0])])  # leaves momentum
    before = snapshot(learner)
    metrics = learner.update(2, [honest_group(models(), [])])
    assert (metrics["loss"], metrics["grad_norm"], metrics["loss_tokens"]) == (0, 0, 0)
    assert metrics["logprob_gap"] > 1e-4
    assert torch.equal(snapshot(learner), before)


def test_skipping_is_exact_even_when_every_sample_is_skipped(models, job):
    ends = []
    for skip in ("true", "false"):
        _, learner = make_learner(models(), job, "rollout.max_logprob_gap=1", f"system.skip_zero_advantage={skip}")
        for step, advantages in enumerate(([1.0, -1.0], [0.0, 0.0]), 1):
            learner.update(step, [honest_group(models(), advantages)])
        ends.append(snapshot(learner))
    assert torch.equal(*ends)


@pytest.mark.parametrize("advantages", [[1.0, -1.0], []])
@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_a_gap_stops_the_update(models, job, advantages, error):
    _, learner = make_learner(models(), job)
    group, before = honest_group(models(), advantages), snapshot(learner)
    group.samples[0].completion.logprobs[0] += error
    with pytest.raises(RunFailed, match=r"Step 3: .* not running the trainer's model"):
        learner.update(3, [group])
    assert torch.equal(snapshot(learner), before)


def test_a_gradient_that_is_not_finite_never_reaches_the_optimizer(models, job):
    _, learner = make_learner(models(), job)
    before = snapshot(learner)
    with pytest.raises(RunFailed, match="gradient is not finite"):
        learner.update(1, [honest_group(models(), [float("inf"), -1.0])])
    assert torch.equal(snapshot(learner), before)
    assert not learner.trainer.optimizer.state


def test_one_forward_pass_and_no_second_model_without_kl(models, job):
    _, learner = make_learner(models(), job)
    seen = []
    learner.trainer.policy.model.model.embed_tokens.register_forward_hook(
        lambda _, ids, out: seen.append(ids[0].numel())
    )
    learner.update(1, [honest_group(models(), [1.0, -1.0])])
    assert seen == [len(PROMPT) + 2 + 1]  # the prompt once, and no closing token
    assert learner.trainer.reference is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_warming_up_leaves_no_trace(models, job, dtype):
    settings = [
        "rollout.max_lag=1",
        "loss.kl_weight=0.1",
        "rollout.max_logprob_gap=100",
        "optimizer.learning_rate=0.01",
    ]
    cold, warm = (make_learner(models(), replace(job, dtype=dtype), *settings)[1] for _ in range(2))
    for step in (1, 2):  # the second is as after a resume, when Adam has state
        warm.warm_up()
        work = step, plain.ragged_groups(), [probe_of(plain.load(models()))]
        assert warm.update(*work) == cold.update(*work)
    for ours, theirs in zip(warm.trainer.state().values(), cold.trainer.state().values(), strict=True):
        assert torch.equal(whole(ours), whole(theirs))


@pytest.mark.slow
def test_after_warming_up_no_pack_compiles(models, job):
    torch.compiler.reset()
    settings = ["system.compile=true", "loss.kl_weight=0.1", "rollout.max_logprob_gap=100", "rollout.max_lag=1"]
    _, learner = make_learner(models(), job, *settings)
    timer = PhaseTimer(job.device)
    learner.warm_up()
    assert timer.compilations > 0
    timer.start_step()
    for length in (1, 2, 64, 127, 128, 129, 256, 300, 600):
        answers = [([5] * length, [-3.0] * length), ([6], [-3.0])]
        learner.update(1, [plain.group(0, [1], answers, [1.0, -1.0])], [probe_of(plain.load(models()))])
    assert timer.compilations == 0


def test_random_weights_need_only_a_config(models, job):
    with initial_weights(models("deepseek_v3_fp8"), are_random=True) as (folder, read):
        assert [path.name for path in folder.iterdir()] == ["config.json"]
        rank = rank_context(load_config("tiny"), None, folder, job)
        first, second = (synced(folder, job, start_learner(rank, None, read)) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    experts = [first[f"model.layers.1.mlp.experts.{number}.up_proj.weight"] for number in (0, 1)]
    assert experts[0].std().item() == pytest.approx(0.1, rel=0.1)
    assert not torch.equal(*experts)


def test_flops_are_those_that_torch_counts(models, job):
    model, config = plain.load(models("qwen3_untied")), plain.load(models("qwen3_untied")).config
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 40, dtype=torch.long)).logits.sum().backward()
    # The plain model also computes the pairs of tokens that the mask hides.
    hidden_pairs = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * 40 * 39 // 2
    counted = model_shape(models("qwen3_untied")).training_flops(1, [40])
    assert counted == pytest.approx(counter.get_total_flops() - hidden_pairs, rel=1e-3)


def test_the_kl_and_the_clipped_share_are_those_of_the_plain_model(models, job):
    settings = ["loss.kl_weight=0.1", "optimizer.learning_rate=0.003", "rollout.max_logprob_gap=100"]
    groups, start, moved = plain.ragged_groups(), plain.load(models()), plain.load(models())
    _, once = make_learner(models(), job, *settings)
    first = once.update(1, groups)
    moved.load_state_dict(synced(models(), job, once), strict=False)
    samples = plain.selected_samples(groups)
    pairs = [(sample.prompt_ids, sample.completion.token_ids) for sample in samples]
    before, after = (torch.cat(plain.logprobs(model, pairs, 0.7)).detach() for model in (start, moved))
    signs = torch.tensor([sample.advantage for sample in samples for _ in sample.completion.token_ids])
    ratio = (after - before).exp()
    clipped = (((ratio > 1.28) & (signs > 0)) | ((ratio < 0.8) & (signs < 0))).float().mean().item()

    assert (first["kl"], first["clip_fraction"]) == (0, 0)
    assert once.update(2, groups)["kl"] == pytest.approx((1 / ratio + ratio.log() - 1).mean().item(), rel=1e-3)
    _, twice = make_learner(models(), job, *settings, "optimizer.updates_per_step=2")
    assert 0 < twice.update(1, groups)["clip_fraction"] == pytest.approx(clipped, abs=0.01)


def test_a_missing_weight_is_refused(models, job, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")
    tensors = load_file(models() / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BadInput, match=r"lack model\.norm\.weight"):
        make_learner(folder, job)


@pytest.mark.gpu
def test_the_micro_batch_loop_never_waits_for_the_device(models, job):
    _, learner = make_learner(models(), replace(job, dtype=torch.bfloat16), "system.micro_batch_tokens=40")
    batches, _ = learner.dispatch(plain.ragged_groups())
    learner.forward_backward(batches, 1)  # compiles
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            learner.forward_backward(batches, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) < len(batches)  # only those that read the totals
