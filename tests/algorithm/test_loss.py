import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo import policy_loss, token_advantages
from reasoning_grpo.algorithm import plain
from reasoning_grpo.config.schema import LossConfig
from reasoning_grpo.records import Completion, Sample
from reasoning_grpo.training.protocol import MicroBatch


def inputs(**changes):
    zeros = torch.zeros(4)
    return {
        "old_logprobs": zeros,
        "engine_logprobs": zeros,
        "advantages": torch.ones(4),
        "mask": torch.ones(4, dtype=torch.bool),
        "total_tokens": 4,
    } | changes


def loss_and_gradient(logprobs, **changes):
    logprobs = torch.as_tensor(logprobs).clone().requires_grad_()
    loss = policy_loss(logprobs, **inputs(**changes))
    loss.backward()
    return loss.item(), logprobs.grad.tolist()


def test_clipping_is_asymmetric_and_stops_the_gradient():
    ratios = torch.tensor([1.25, 1.5, 0.75, 1.5])
    loss, gradient = loss_and_gradient(ratios.log(), advantages=torch.tensor([2.0, 2, -1, -1]), total_tokens=10)
    assert loss == pytest.approx(-(1.25 * 2 + 1.28 * 2 - 0.8 - 1.5) / 10)
    assert gradient == pytest.approx([-0.25, 0, 0, 0.15])


def test_importance_weights_are_truncated():
    engine = -torch.tensor([0.5, 1, 1.5, 9]).log()
    assert loss_and_gradient(torch.zeros(4), engine_logprobs=engine)[1] == pytest.approx([-0.125, -0.25, -0.375, -0.5])
    assert loss_and_gradient(torch.zeros(4), engine_logprobs=engine, importance_cap=None)[1] == [-0.25] * 4


def test_the_kl_term_by_hand():
    loss, gradient = loss_and_gradient(
        torch.zeros(4), advantages=torch.zeros(4), kl_weight=0.5, reference_logprobs=torch.full([4], math.log(2))
    )
    assert loss == pytest.approx(0.5 * (2 - math.log(2) - 1))
    assert gradient == pytest.approx([0.5 * (1 - 2) / 4] * 4)


def test_gspo_clips_a_completion_as_a_whole():
    """The geometric means are 1.2 and 1.5, so a token at 2.88 keeps its gradient, and one at 1 loses it."""
    ratios = torch.tensor([0.5, 2.88, 1, 2.25])
    loss, gradient = loss_and_gradient(
        ratios.log(), objective="gspo", lengths=[2, 2], aggregation="sequence_mean", total_completions=2
    )
    assert loss == pytest.approx(-(1.2 + 1.28) / 2)
    assert gradient == pytest.approx([-0.3, -0.3, 0, 0])


def test_cispo_bounds_the_weight_and_keeps_the_gradient():
    ratios, advantages = torch.tensor([1.25, 3, 0.5, 3]), torch.tensor([2.0, 2, -1, -1])
    loss, gradient = loss_and_gradient(
        [-1.0] * 4, old_logprobs=-1 - ratios.log(), advantages=advantages, objective="cispo", importance_cap=None
    )
    assert loss == pytest.approx((2.5 + 2.56 - 0.8 - 1.28) / 4)
    assert gradient == pytest.approx([-2.5 / 4, -2.56 / 4, 0.8 / 4, 1.28 / 4])


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [("token_mean", [1 / 4] * 4), ("sequence_mean", [1 / 2, 1 / 6, 1 / 6, 1 / 6]), ("constant", [1 / 20] * 4)],
)
def test_each_aggregation_by_hand(aggregation, weights):
    sizes = {"lengths": [1, 3], "total_completions": 2, "max_new_tokens": 10}
    loss, gradient = loss_and_gradient(torch.zeros(4), aggregation=aggregation, **sizes)
    assert (loss, [-value for value in gradient]) == (pytest.approx(-sum(weights)), pytest.approx(weights))


@pytest.mark.parametrize(("level", "weights", "masked"), [("token", [0, 4, 0, 4], 2), ("sequence", [0.25, 4, 0, 0], 2)])
def test_an_importance_mask_replaces_the_cap_and_keeps_the_denominator(level, weights, masked):
    """The completions' geometric means are 1 and 6."""
    mask = {"importance_mask": level, "importance_bounds": (0.5, 5), "lengths": [2, 2]}
    mask["engine_logprobs"] = -torch.tensor([0.25, 4, 9, 4]).log()
    assert loss_and_gradient(torch.zeros(4), **mask)[1] == pytest.approx([-weight / 4 for weight in weights])
    assert policy_loss(torch.zeros(4), with_sums=True, **inputs(**mask))[1]["importance_masked"] == masked


def test_a_capped_kl_term_has_no_gradient():
    reference = torch.tensor([15, *[math.log(2)] * 3])
    capped = {"advantages": torch.zeros(4), "kl_weight": 0.5, "kl_cap": 10, "reference_logprobs": reference}
    loss, gradient = loss_and_gradient(torch.zeros(4), **capped)
    assert loss == pytest.approx(0.5 * (10 + 3 * (1 - math.log(2))) / 4)
    assert gradient == pytest.approx([0, -0.125, -0.125, -0.125])
    assert policy_loss(torch.zeros(4), with_sums=True, **inputs(**capped))[1]["kl_capped"] == 1


@pytest.mark.parametrize(("kl_gradient", "is_exact"), [("exact", True), ("k3", False)])
def test_only_the_exact_kl_term_has_the_gradient_of_the_kl(kl_gradient, is_exact):
    """Each of four tokens is drawn from an earlier policy, so its term is weighted by that policy's probability."""
    logits, old, reference = torch.randn(3, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    now, old, reference = logits.requires_grad_().log_softmax(0), old.log_softmax(0), reference.log_softmax(0)
    settings = {"kl_weight": 1, "kl_gradient": kl_gradient, "reference_logprobs": reference}
    settings |= {"old_logprobs": old, "engine_logprobs": old, "advantages": 0 * old, "total_tokens": 1}
    terms = torch.stack([policy_loss(now, mask=alone, **settings) for alone in torch.eye(4, dtype=torch.bool)])
    ours, true = (
        torch.autograd.grad(kl, logits, retain_graph=True)[0]
        for kl in (old.exp() @ terms, now.exp() @ (now - reference))
    )
    assert torch.allclose(ours, true) == is_exact


@given(
    objective=st.sampled_from(["clip", "gspo", "cispo", "examples.soft_gate:objective"]),
    aggregation=st.sampled_from(["token_mean", "sequence_mean", "constant"]),
    mask=st.sampled_from([None, "token", "sequence"]),
    kl=st.fixed_dictionaries({"kl_cap": st.sampled_from([None, 0.1]), "kl_gradient": st.sampled_from(["k3", "exact"])}),
    micro_batches=st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=3),
    seed=st.integers(0, 999),
)
def test_any_variant_in_any_micro_batches_is_the_plain_loss(objective, aggregation, mask, kl, micro_batches, seed):
    importance = {"importance_mask": mask, "importance_bounds": mask and (0.7, 1.5)}
    settings = LossConfig(objective=objective, aggregation=aggregation, kl_weight=0.3, **kl, **importance)
    lengths, noise = [length for batch in micro_batches for length in batch], torch.Generator().manual_seed(seed)
    now, old, engine, reference = 0.4 * torch.randn(4, sum(lengths), generator=noise, dtype=torch.float64) - 2
    advantages = token_advantages(torch.randn(len(lengths), generator=noise).double(), torch.tensor(lengths))
    now = now.clone().requires_grad_()

    config = SimpleNamespace(loss=settings, rollout=SimpleNamespace(max_new_tokens=6))
    losses = plain.token_losses(now, old, engine, reference, advantages, settings, lengths)
    expected = plain.aggregate(losses, lengths, config, sum(lengths), len(lengths))

    total, logged, start = 0, 0, 0
    for of_batch in micro_batches:
        part, start = slice(start, start + sum(of_batch)), start + sum(of_batch)
        samples = [Sample([0], Completion([0] * length, [], True)) for length in of_batch]
        in_loss = torch.ones(sum(of_batch), dtype=torch.bool)
        batch = MicroBatch(
            samples, advantages[part], in_loss, engine[part], old[part], reference[part], len(lengths), 6
        )
        share, sums = batch.loss(now[part], settings, sum(lengths))
        total, logged = total + share, logged + sums["loss"].item() / sum(lengths)
    torch.testing.assert_close((total, torch.autograd.grad(total, now)), (expected, torch.autograd.grad(expected, now)))
    assert logged == pytest.approx(expected.item(), abs=1e-5)


VARIANTS = [
    {},
    {"objective": "gspo", "aggregation": "sequence_mean", "importance_mask": "sequence", "kl_cap": 10},
    {"objective": "cispo", "aggregation": "constant", "importance_mask": "token"},
]
SIZES = {"lengths": [1, 3], "total_completions": 2, "max_new_tokens": 4, "importance_bounds": (0.1, 5)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_huge_log_ratios_give_finite_gradients(variant):
    loss, gradient = loss_and_gradient(
        [200.0, -200, 200, -200],
        advantages=torch.tensor([1.0, 1, -1, -1]),
        engine_logprobs=torch.tensor([200.0, -200, -200, 200]),
        kl_weight=1.0,
        reference_logprobs=torch.zeros(4),
        **SIZES | variant,
    )
    assert all(map(math.isfinite, [loss, *gradient]))


@pytest.mark.parametrize("filler", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("variant", VARIANTS)
def test_masked_positions_change_nothing(filler, variant):
    def result(last):
        names = ["old_logprobs", "engine_logprobs", "advantages", "reference_logprobs"]
        tensors = {name: torch.tensor([-1.0, -2, -n, last]) for n, name in enumerate(names, 1)}
        mask = torch.tensor([True, True, True, False])
        return loss_and_gradient([-1.1, -1.9, -1.0, last], mask=mask, kl_weight=0.1, **tensors | SIZES | variant)

    assert result(filler) == result(0.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"advantages": torch.ones(4, 1)}, "advantages has shape"),
        ({"engine_logprobs": torch.zeros(1)}, "engine_logprobs has shape"),
        ({"mask": torch.ones(1, 4, dtype=torch.bool)}, "mask has shape"),
        ({"mask": torch.ones(4)}, "boolean"),
        ({"total_tokens": 0}, "positive"),
        ({"kl_weight": 0.1}, "reference_logprobs"),
        ({"objective": "ppo"}, "objective must be"),
        ({"objective": "gspo"}, "lengths"),
        ({"objective": "gspo", "lengths": [1, 2]}, "add up"),
        ({"importance_mask": "token"}, "importance_bounds"),
        ({"aggregation": "mean"}, "aggregation must be"),
        ({"aggregation": "constant", "total_completions": 2}, "positive"),
    ],
)
def test_bad_inputs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        policy_loss(torch.zeros(4), **inputs(**changes))


def test_every_token_gets_its_completions_advantage():
    assert token_advantages(torch.tensor([1.0, -2]), torch.tensor([2, 3])).tolist() == [1, 1, -2, -2, -2]
    with pytest.raises(ValueError, match="one value for each completion"):
        token_advantages(torch.ones(2, 1), torch.tensor([2, 3]))
