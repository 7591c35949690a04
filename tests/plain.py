"""The plain mathematics on an unmodified Transformers model, and groups to try it on."""

import random

import torch
from transformers import AutoModelForCausalLM

from reasoning_grpo.algorithm import plain
from reasoning_grpo.records import Completion, Group, Problem, Sample, SampleId
from tests.miniature import EOS, VOCABULARY


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logprobs(model, pairs, temperature):
    """For each (prompt ids, completion ids), the log-probs of the completion's tokens."""
    samples = [Sample(prompt, Completion(ids, [], True)) for prompt, ids in pairs]
    return plain.logprobs(model, samples, temperature).split([len(ids) for _, ids in pairs])


def selected_samples(groups):
    return [sample for group in groups for sample in group.selected]


def loss(model, groups, config, start=None, old=None):
    """`start` is the model of the KL term, and `old` the one that the step began with."""
    samples, temperature = selected_samples(groups), config.rollout.temperature
    if config.loss.mask_truncated:
        samples = [sample for sample in samples if sample.completion.finished]

    def scored(scorer):  # one at a time, since padding would be most of the work
        return torch.cat([plain.logprobs(scorer, [sample], temperature) for sample in samples])

    now = scored(model)
    with torch.no_grad():
        before = scored(old) if old else now.detach()
        first = scored(start or model) if config.loss.kl_weight else None
    engine = torch.tensor([value for sample in samples for value in sample.completion.logprobs])
    advantages = torch.tensor([sample.advantage for sample in samples for _ in sample.completion.token_ids])
    lengths = [len(sample.completion.token_ids) for sample in samples]
    losses = plain.token_losses(now, before, engine, first, advantages, config.loss, lengths)
    return plain.aggregate(losses, lengths, config, sum(lengths), len(samples))


def group(number, prompt, completions, advantages):
    """Make a group of (token ids, engine log-probs). It is filtered out if there are no advantages."""
    samples = [
        Sample(
            prompt, Completion(ids, values, True), id=SampleId(1, number, index), problem=Problem(str(number), "", "")
        )
        for index, (ids, values) in enumerate(completions)
    ]
    for sample, advantage in zip(samples, advantages, strict=False):
        sample.advantage, sample.in_loss = advantage, True
    return Group(samples, selected=samples[: len(advantages)])


def ragged_groups():
    """Groups of very different sizes, with every case that packing treats specially."""
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(VOCABULARY) for _ in range(count)]

    def scored(*completions):  # near the model's own log-probs, so that some weights reach the cap
        return [(tokens, [rng.uniform(-5, -2) for _ in tokens]) for tokens in completions]

    prompt, start = ids(9), ids(4)
    return [
        group(0, prompt, scored(start + ids(3), start + ids(1), start, start, [EOS]), [1.5, -0.5, 0.3, -0.7, -0.6]),
        group(1, ids(150), scored([*ids(170), EOS], ids(2), ids(30)), [-1.0, 0.5, 0.5]),
        group(2, prompt, scored(ids(5), ids(6)), [0.0, 0.0]),  # the same prompt again, with no advantage
        group(3, ids(4), scored(ids(5), ids(6)), []),
        group(4, prompt + start[:2], scored(start[2:] + ids(2), ids(7), ids(3)), [1.0, 0.0, -1.0]),
        group(5, ids(1), scored(ids(1), ids(12)), [0.7, -0.7]),
    ]
