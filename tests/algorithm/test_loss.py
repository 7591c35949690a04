import math

import pytest
import torch

from reasoning_grpo import policy_loss, token_advantages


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


def test_huge_log_ratios_give_finite_gradients():
    loss, gradient = loss_and_gradient(
        [200.0, -200, 200, -200],
        advantages=torch.tensor([1.0, 1, -1, -1]),
        engine_logprobs=torch.tensor([200.0, -200, -200, 200]),
        kl_weight=1.0,
        reference_logprobs=torch.zeros(4),
    )
    assert all(map(math.isfinite, [loss, *gradient]))


@pytest.mark.parametrize("filler", [math.nan, math.inf, -math.inf])
def test_masked_positions_change_nothing(filler):
    def result(last):
        names = ["old_logprobs", "engine_logprobs", "advantages", "reference_logprobs"]
        tensors = {name: torch.tensor([-1.0, -2, -n, last]) for n, name in enumerate(names, 1)}
        mask = torch.tensor([True, True, True, False])
        return loss_and_gradient([-1.1, -1.9, -1.0, last], mask=mask, kl_weight=0.1, **tensors)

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
    ],
)
def test_bad_inputs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        policy_loss(torch.zeros(4), **inputs(**changes))


def test_every_token_gets_its_completions_advantage():
    assert token_advantages(torch.tensor([1.0, -2]), torch.tensor([2, 3])).tolist() == [1, 1, -2, -2, -2]
    with pytest.raises(ValueError, match="one value for each completion"):
        token_advantages(torch.ones(2, 1), torch.tensor([2, 3]))
