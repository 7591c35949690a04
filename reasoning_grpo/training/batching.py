"""Which samples a step trains on, and which rank takes which in what micro-batch."""

import heapq
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap

from reasoning_grpo.config import Config
from reasoning_grpo.models.shape import ModelShape
from reasoning_grpo.records import Completion, Group, Probe, Sample

# The guard compares at least this many samples, even when none is trained on.
GUARD_SAMPLES = 4
# Every pass needs all trainers, so one that has too little work gets this. It adds nothing to the gradient.
DUMMY_SAMPLE = Sample(prompt_ids=[0, 0], completion=Completion([0], [0.0], finished=True))


@dataclass(frozen=True)
class StepSamples:
    by_group: list[list[Sample]]
    loss_tokens: int  # the loss's denominator, which counts skipped samples too
    skipped: int


@dataclass(frozen=True)
class Share:
    """One trainer's micro-batches, and the whole step's counts."""

    micro_batches: list[list[Sample]]
    counts: dict[str, int]


def split_step(groups: Sequence[Group], group_size: int, parts: int) -> list[list[Group]]:
    """Equal stretches of the step's samples, in the order of the draws. A dropped group keeps its room in them."""
    if parts == 1:
        return [list(groups)]
    ends = [len(groups) * group_size * part // parts for part in range(parts + 1)]
    mini_batches = []
    for start, stop in pairwise(ends):
        pieces = []
        for number in range(start // group_size, math.ceil(stop / group_size)):
            group, own = groups[number], slice(max(start - number * group_size, 0), stop - number * group_size)
            pieces.append(replace(group, chosen=group.chosen[own], advantages=group.advantages[own]))
        mini_batches.append(pieces)
    return mini_batches


def deal_step(
    groups: Sequence[Group], config: Config, shape: ModelShape, trainers: int, token_budget: int
) -> list[Share]:
    # Under a KL term, a sample with no advantage still has a gradient.
    samples = step_samples(groups, config.system.skip_zero_advantage and not config.loss.kl_weight)
    trained = [(len(group[0].prompt_ids), _answer_lengths(group)) for group in samples.by_group if group[0].in_loss]
    counts = {
        "loss_tokens": samples.loss_tokens,
        "skipped_samples": samples.skipped,
        "trained_tokens": sum(sum(lengths) for _, lengths in trained),
        "training_flops": sum(starmap(shape.training_flops, trained)) * config.optimizer.updates_per_step,
    }
    return [Share(own, counts) for own in plan_micro_batches(samples.by_group, trainers, token_budget)]


def deal_probes(probes: Sequence[Probe], trainers: int) -> list[list[list[Sample]]]:
    """Equally many micro-batches for each trainer. Each is one engine's probe, or empty."""
    assert probes, "under lag, no update may go without a probe"
    batches = [[Sample(probe.prompt_ids, one) for one in probe.completions] for probe in probes]
    batches += [[]] * (-len(batches) % trainers)
    return [batches[rank::trainers] for rank in range(trainers)]


def step_samples(groups: Sequence[Group], skip_zero_advantage: bool) -> StepSamples:
    chosen = [
        [
            Sample(group.prompt_ids, group.candidates[index].completion, advantage, in_loss=True)
            for index, advantage in zip(group.chosen, group.advantages, strict=True)
        ]
        for group in groups
    ]
    needed = [[sample for sample in group if sample.advantage or not skip_zero_advantage] for group in chosen]
    loss_tokens = sum(len(sample.completion.token_ids) for group in chosen for sample in group)
    skipped = sum(map(len, chosen)) - sum(map(len, needed))
    if not any(needed):
        watched = groups[0].candidates[:GUARD_SAMPLES]
        needed = [[Sample(groups[0].prompt_ids, candidate.completion) for candidate in watched]]
    return StepSamples([group for group in needed if group], loss_tokens, skipped)


def plan_micro_batches(groups: list[list[Sample]], ranks: int, token_budget: int) -> list[list[list[Sample]]]:
    """Micro-batches for each rank: equally many, since every one runs collectives. Some may be empty.

    A group stays whole if it fits. Only a single sample can exceed the budget.
    """
    total = sum(map(_tokens, groups))
    limit = min(token_budget, math.ceil(total / ranks))
    pieces = sorted((piece for group in groups for piece in _split(group, limit)), key=_tokens, reverse=True)

    batches: list[list[Sample]] = []
    loads: list[tuple[int, int]] = []  # a heap of (tokens, batch number)

    def add_round() -> None:
        for _ in range(ranks):
            heapq.heappush(loads, (0, len(batches)))
            batches.append([])

    for _ in range(min(math.ceil(total / (token_budget * ranks)), math.ceil(len(pieces) / ranks))):
        add_round()
    for piece in pieces:
        if loads[0][0] and loads[0][0] + _tokens(piece) > token_budget:
            add_round()
        load, number = loads[0]
        batches[number] += piece
        heapq.heapreplace(loads, (load + _tokens(piece), number))
    # Ranks wait for each other at every layer, so batches that run together should be alike.
    by_size = [batches[number] for _, number in sorted(loads, reverse=True)]
    return [by_size[rank::ranks] for rank in range(ranks)]


def synthetic_samples(tokens: int, longest: int, vocabulary: int) -> list[Sample]:
    """About so many tokens of noise, for warming up."""
    noise = random.Random(0)
    lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)]
    answers = [Completion(noise.choices(range(vocabulary), k=length), [0.0] * length, True) for length in lengths]
    return [Sample([0], answer, advantage=1.0, in_loss=True) for answer in answers]


def _answer_lengths(samples: Sequence[Sample]) -> list[int]:
    return [len(sample.completion.token_ids) for sample in samples]


def _tokens(group: list[Sample]) -> int:
    return len(group[0].prompt_ids) + sum(len(sample.completion.token_ids) - 1 for sample in group)


def _split(group: list[Sample], limit: int) -> list[list[Sample]]:
    if len(group) == 1 or _tokens(group) <= limit:
        return [group]
    return _split(group[::2], limit) + _split(group[1::2], limit)
