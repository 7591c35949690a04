"""Rough times for a step of `bench`'s work with no sample skipped, from its sizes and from stated rates."""

import math
from statistics import fmean

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import Config
from reasoning_grpo.models.weights import holds_experts
from reasoning_grpo.tools.bench.lengths import completion_length, prompt_length
from reasoning_grpo.tools.plan.generation import Lengths, round_seconds
from reasoning_grpo.tools.plan.plan import Plan
from reasoning_grpo.tools.plan.rates import Rates

MOST_STEPS = 8
MOST_ANSWERS = 2**15  # that are drawn. A larger step is priced as several of this size.


def draw_lengths(config: Config) -> list[Lengths]:
    """Those of several steps, since one step's longest answer is luck."""
    candidates = config.selection.candidates
    problems = min(config.prompts_per_step, MOST_ANSWERS // candidates)
    seed, steps = config.seed or 0, min(MOST_STEPS, MOST_ANSWERS // (problems * candidates))
    return [
        [
            [
                completion_length(config, f"{step}/{draw}", derive_seed(seed, step, draw, one))
                for one in range(candidates)
            ]
            for draw in range(problems)
        ]
        for step in range(1, steps + 1)
    ]


def step_seconds(plan: Plan, rates: Rates, sync_bytes: float, steps: list[Lengths]) -> dict[str, float]:
    scale = plan.config.prompts_per_step / len(steps[0])
    generation = [scale * seconds for seconds in round_seconds(plan, rates, steps)]
    training = [scale * _training(plan, rates, lengths) for lengths in steps]
    overlaps = plan.config.rollout.schedule.overlaps_training and plan.layout.rollout_ranks
    work = [max(both) if overlaps else sum(both) for both in zip(generation, training, strict=True)]
    sync = sync_bytes / _sync_rate(plan, rates)
    return {
        "generation": fmean(generation),
        "training": fmean(training),
        "weight_sync": sync,
        "step": fmean(work) + sync,
    }


def _sync_rate(plan: Plan, rates: Rates) -> float:
    """Shared ranks only gather a dense model. Any other sync sends from rank to rank."""
    system, layout = plan.config.system, plan.layout
    if layout.rollout_ranks or plan.shape.experts:
        return rates.direct(system, layout.ranks)
    return rates.ring(system, layout.shards)


def _training(plan: Plan, rates: Rates, lengths: Lengths) -> float:
    """Computing and sending are not taken to overlap."""
    config, shape, trainers = plan.config, plan.shape, len(plan.layout.trainers)
    prompt, budget = prompt_length(config), config.system.micro_batch(not plan.accelerator)
    groups = [answers[: config.selection.group_size] for answers in lengths]
    tokens = sum(prompt + sum(answers) for answers in groups) / trainers
    # An answer that is longer than a micro-batch has one to itself.
    filled = sum(prompt + sum(min(length, budget) for length in answers) for answers in groups) / trainers
    forwards = 1 + config.system.activation_checkpointing + bool(config.loss.kl_weight)
    flops = sum(shape.training_flops(prompt, answers) for answers in groups) / trainers * (forwards + 2) / 3
    adamw = config.optimizer
    sending = adamw.mini_batches * _sending(
        plan, rates, tokens * (forwards + 1) / adamw.mini_batches, math.ceil(filled / budget / adamw.mini_batches)
    )
    scoring = flops / (forwards + 2) * (1 - 1 / adamw.mini_batches)  # the later mini-batches, before any update
    return adamw.updates_per_step * (flops / rates.tflops / 1e12 + sending) + scoring / rates.tflops / 1e12


def _sending(plan: Plan, rates: Rates, routed_tokens: float, micro_batches: int) -> float:
    system, shape, layout, width = plan.config.system, plan.shape, plan.layout, plan.dtype.itemsize
    gathers = 2 + bool(plan.config.loss.kl_weight)
    bytes_a_value = width + 4 if layout.keeps_gathered else micro_batches * (gathers * width + 4)
    experts = sum(shape.count(name) for name in shape.parameters if holds_experts(name))
    row_parts = layout.shards // layout.expert_ranks
    foreign_dense = (shape.count() - experts) * (1 - 1 / layout.shards)
    foreign_rows = experts / layout.expert_ranks * (1 - 1 / row_parts)
    between_copies = 2 * 4 * shape.count() / layout.shards * (1 - 1 / layout.replicas)

    seconds = foreign_dense * bytes_a_value / rates.ring(system, layout.shards)
    seconds += foreign_rows * bytes_a_value / rates.ring(system, row_parts, stride=layout.expert_ranks)
    seconds += between_copies / rates.ring(system, layout.replicas, stride=layout.shards)
    if layout.expert_ranks > 1:
        routed = routed_tokens * shape.config.num_experts_per_tok * shape.config.hidden_size * width
        seconds += 2 * routed * experts / shape.experts_in_a_layer / rates.direct(system, layout.expert_ranks)
    return seconds
