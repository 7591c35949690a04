"""Divide a step's selected samples into mini-batches, among the training ranks, and into micro-batches."""

import heapq
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from reasoning_grpo.config import Config
from reasoning_grpo.models.shape import ModelShape
from reasoning_grpo.records import NO_PROBLEM, Completion, Group, Sample, Turn

# If no sample is trained on, the guard still compares this many.
GUARD_SAMPLES = 4
# Every forward pass needs all ranks, so one that has too little work gets this. It adds nothing to the gradient.
DUMMY_SAMPLE = Sample(prompt_ids=[0, 0], completion=Completion([0], [0.0], finished=True))
MicroBatches = list[list[Sample]]  # of one rank


def split_step(groups: Sequence[Group], group_size: int, mini_batches: int) -> list[list[Group]]:
    """Cut the step's samples, in the order of their groups, into equal mini-batches.

    Filtered groups leave their slots empty, so the split does not depend on rewards.
    """
    if mini_batches == 1:
        return [list(groups)]
    ends = [len(groups) * group_size * number // mini_batches for number in range(mini_batches + 1)]
    parts = []
    for start, stop in pairwise(ends):
        part = []
        for number in range(start // group_size, math.ceil(stop / group_size)):
            slots = slice(max(start - number * group_size, 0), stop - number * group_size)
            part.append(replace(groups[number], selected=groups[number].selected[slots]))
        parts.append(part)
    return parts


def shard_mini_batch(
    groups: Sequence[Group], config: Config, shape: ModelShape, ranks: int, token_budget: int
) -> list[tuple[MicroBatches, dict[str, int]]]:
    """Return each rank's micro-batches, with the counts of the whole mini-batch."""
    in_loss = [[sample for sample in group.selected if not is_masked(sample, config)] for group in groups]
    needed = ([sample for sample in group if sample.advantage or not config.skips_zero_advantage] for group in in_loss)
    trained = [list(map(_without_text, group)) for group in needed if group]
    counted = [sample for group in in_loss for sample in group]  # the loss's denominators count skipped samples too
    flops = sum(_training_flops(group, shape) for group in trained)
    counts = {
        "loss_tokens": sum(_lengths(counted)),
        "loss_samples": len(counted),
        "skipped_samples": len(counted) - sum(map(len, trained)),
        "trained_tokens": sum(sum(_lengths(group)) for group in trained),
        "training_flops": flops * config.optimizer.updates_per_step,
    }
    for_guard = [
        Sample(sample.prompt_ids, sample.completion, turns=sample.turns) for sample in groups[0].samples[:GUARD_SAMPLES]
    ]
    return [(batches, counts) for batches in plan_micro_batches(trained or [for_guard], ranks, token_budget)]


def is_masked(sample: Sample, config: Config) -> bool:
    """Test whether loss.mask_truncated takes this sample out of the loss. Under `bench`, no completion is finished."""
    is_at_limit = len(sample.completion.token_ids) == config.rollout.max_new_tokens
    return config.loss.mask_truncated and is_at_limit and not sample.completion.finished


def shard_probes(probes: Sequence[list[Sample]], ranks: int) -> list[MicroBatches]:
    """Return equally many micro-batches for each rank. Each is one engine's probe, or empty."""
    assert probes, "under lag, no update may go without a probe"
    batches = [*probes, *([] for _ in range(-len(probes) % ranks))]
    return [batches[rank::ranks] for rank in range(ranks)]


def plan_micro_batches(groups: list[list[Sample]], ranks: int, token_budget: int) -> list[MicroBatches]:
    """Pack the samples into equally many micro-batches per rank, since each runs collectives. Some may be empty.

    A group stays together if it fits, so that its prompt is computed once. Only a single sample can exceed the budget.
    """
    total = sum(map(_tokens, groups))
    limit = min(token_budget, math.ceil(total / ranks))
    pieces = sorted((piece for group in groups for piece in _split(group, limit)), key=_tokens, reverse=True)

    batches: list[list[Sample]] = []
    loads: list[tuple[int, int]] = []  # a heap of (tokens, batch number)

    def add_batch_per_rank() -> None:
        for _ in range(ranks):
            heapq.heappush(loads, (0, len(batches)))
            batches.append([])

    for _ in range(min(math.ceil(total / (token_budget * ranks)), math.ceil(len(pieces) / ranks))):
        add_batch_per_rank()
    for piece in pieces:
        if loads[0][0] and loads[0][0] + _tokens(piece) > token_budget:
            add_batch_per_rank()
        load, number = loads[0]
        batches[number] += piece
        heapq.heapreplace(loads, (load + _tokens(piece), number))
    # Ranks wait for each other at every layer, so batches that run together should be alike.
    by_size = [batches[number] for _, number in sorted(loads, reverse=True)]
    return [by_size[rank::ranks] for rank in range(ranks)]


def synthetic_samples(tokens: int, longest: int, vocabulary: int) -> list[Sample]:
    """Return about so many random tokens, for warming up."""
    noise = random.Random(0)
    lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)]
    completions = [Completion(noise.choices(range(vocabulary), k=length), [0.0] * length, True) for length in lengths]
    return [Sample([0], completion, advantage=1.0, in_loss=True) for completion in completions]


def _lengths(samples: Sequence[Sample]) -> list[int]:
    return [sample.sampled_tokens for sample in samples]


def _without_text(sample: Sample) -> Sample:
    """Copy a sample for a trainer, which needs no text."""
    turns = [Turn(turn.tokens, turn.reply_tokens) for turn in sample.turns]
    return replace(sample, text="", problem=NO_PROBLEM, turns=turns)


def _training_flops(group: list[Sample], shape: ModelShape) -> int:
    lengths = [len(sample.completion.token_ids) for sample in group]
    return shape.training_flops(len(group[0].prompt_ids), lengths, reply_tokens=sum(lengths) - sum(_lengths(group)))


def _tokens(group: list[Sample]) -> int:
    return len(group[0].prompt_ids) + sum(len(sample.completion.token_ids) - 1 for sample in group)


def _split(group: list[Sample], limit: int) -> list[list[Sample]]:
    if len(group) == 1 or _tokens(group) <= limit:
        return [group]
    return _split(group[::2], limit) + _split(group[1::2], limit)
