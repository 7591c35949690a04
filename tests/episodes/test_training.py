"""An episode's gradient is that of its flat transcript, with the replies masked out."""

import random

import pytest
import torch

from reasoning_grpo.algorithm import plain as mathematics
from reasoning_grpo.records import Turn, turns_of
from reasoning_grpo.tools.bench.gradient import LINEAR_ADAM, applied_gradient, relative_error
from reasoning_grpo.training.fsdp.packing import pack_samples
from tests import plain
from tests.miniature import VOCABULARY
from tests.training.parity import make_learner, raw_gradient

LOSSES = {
    "default": [],
    "gspo": ["loss.objective=gspo", "loss.aggregation=sequence_mean", "loss.kl_weight=0.5"],
    "cispo": ["loss.objective=cispo", "loss.aggregation=constant"],
    "sequence mask": ["loss.importance_mask=sequence", "loss.importance_bounds=[0.5,1.0]"],
    "custom": ["loss.objective=examples.soft_gate:objective", "loss.aggregation=sequence_mean"],
}


def episode_groups():
    """Ragged episodes. A reply's log-probs are absurd, so that any use of them shows."""
    noise, groups = random.Random(0), []
    for number in range(3):
        episodes = [
            [Turn(noise.randint(1, 6), noise.randint(0, 7)) for _ in range(noise.randint(1, 4))] for _ in range(4)
        ]
        logprobs = [[noise.uniform(-5, -2) if own else 50 for own in sampled(turns)] for turns in episodes]
        completions = [(noise.choices(range(VOCABULARY), k=len(values)), values) for values in logprobs]
        groups.append(plain.group(number, [1, 4 + number], completions, [1.5, -0.5, -0.7, -0.3]))
        for sample, turns in zip(groups[-1].samples, episodes, strict=True):
            sample.turns = turns
    return groups


def sampled(turns):
    return [place < turn.tokens for turn in turns for place in range(turn.tokens + turn.reply_tokens)]


def masked_loss(model, samples, config):
    """It never splits an episode into turns."""
    mask = torch.tensor([own for sample in samples for own in sampled(sample.turns)])
    now = mathematics.logprobs(model, samples, config.rollout.temperature)[mask]
    engine = torch.tensor([value for sample in samples for value in sample.completion.logprobs])[mask]
    advantages = torch.tensor([sample.advantage for sample in samples for _ in sample.completion.token_ids])[mask]
    lengths, reference = [sum(sampled(sample.turns)) for sample in samples], now.detach()
    losses = mathematics.token_losses(now, now.detach(), engine, reference, advantages, config.loss, lengths)
    return mathematics.aggregate(losses, lengths, config, sum(lengths), len(samples))


@pytest.mark.parametrize("trainer", ["fsdp", "examples.plain_trainer:PlainTrainer"])
@pytest.mark.parametrize("loss", LOSSES)
def test_replies_enter_no_loss_denominator_or_ratio(models, job, loss, trainer):
    linear = [f"{key}={value}" for key, value in LINEAR_ADAM.items()]
    settings = [*LOSSES[loss], *linear, f"system.trainer={trainer}", "system.micro_batch_tokens=60"]
    config, learner = make_learner(models(), job, *settings)
    groups, model = episode_groups(), plain.load(models())
    expected = masked_loss(model, plain.selected_samples(groups), config)
    expected.backward()
    metrics = raw_gradient(learner, groups)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert 0 < metrics.get("importance_mask_fraction", 0.5) < 1
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error(dict(applied_gradient(learner)), gradient) < 1e-4


def test_the_counts_and_the_guard_leave_replies_out(models, job):
    _, learner = make_learner(models(), job, "rollout.max_logprob_gap=3")
    groups = episode_groups()
    metrics = learner.update(1, groups)
    tokens = sum(sum(sampled(sample.turns)) for sample in plain.selected_samples(groups))
    assert (metrics["loss_tokens"], metrics["trained_tokens"]) == (tokens, tokens)
    assert metrics["logprob_gap"] < 3


def test_our_trainer_computes_each_token_of_an_episode_once():
    samples = plain.selected_samples(episode_groups())
    assert len(pack_samples(turns_of(samples)).input_ids) <= len(pack_samples(samples).input_ids)
