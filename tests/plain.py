"""GRPO written plainly: one padded batch through an unmodified Transformers model. It shares no code
with the trainer."""

import random

import torch
from transformers import AutoModelForCausalLM

from reasoning_grpo.records import Candidate, Completion, Group, Problem, Verdict
from tests.miniature import EOS, VOCABULARY


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logprobs(model, pairs, temperature):
    """For each (prompt ids, completion ids), the log-probs of the completion's tokens."""
    rows = [prompt + completion for prompt, completion in pairs]
    width = max(map(len, rows))
    ids = torch.tensor([row + [EOS] * (width - len(row)) for row in rows])
    mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
    table = torch.log_softmax(model(input_ids=ids, attention_mask=mask).logits / temperature, dim=-1)
    return [
        table[row, torch.arange(len(completion)) + len(prompt) - 1, completion]
        for row, (prompt, completion) in enumerate(pairs)
    ]


def loss(model, groups, config, start=None, old=None):
    """`start` is the model of the KL term, and `old` the one that the step began with."""
    samples = [
        (group.prompt_ids, group.candidates[index].completion, advantage)
        for group in groups
        for index, advantage in zip(group.chosen, group.advantages, strict=True)
    ]
    pairs = [(prompt, completion.token_ids) for prompt, completion, _ in samples]
    temperature, settings = config.rollout.temperature, config.loss
    with torch.no_grad():
        befores, starts = (logprobs(old or model, pairs, temperature), logprobs(start or model, pairs, temperature))
    terms = []
    for now, before, first, (_, completion, advantage) in zip(
        logprobs(model, pairs, temperature), befores, starts, samples, strict=True
    ):
        ratio = torch.exp(now - before)
        clipped = torch.clamp(ratio, 1 - settings.clip_low, 1 + settings.clip_high)
        weight = torch.exp(before - torch.tensor(completion.logprobs)).clamp(max=settings.importance_cap)
        kl = torch.exp(first - now) - (first - now) - 1
        terms.append(-weight * torch.min(ratio * advantage, clipped * advantage) + settings.kl_weight * kl)
    return torch.cat(terms).mean()


def group(draw, prompt, completions, advantages):
    """A group of (token ids, engine log-probs). It is dropped if there are no advantages."""
    candidates = [Candidate(Completion(ids, values, True), "", Verdict.WRONG) for ids, values in completions]
    problem = Problem(str(draw), "", "")
    return Group(draw, problem, prompt, 0, candidates, list(range(len(advantages))), advantages)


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
