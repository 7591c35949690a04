"""Rough times for a step, from the sizes of the work and from stated rates. Nothing is taken to overlap."""

import math
from dataclasses import dataclass

from reasoning_grpo.models.weights import holds_experts
from reasoning_grpo.planning.plan import Plan


@dataclass(frozen=True)
class Rates:
    """Of one device."""

    network_gb: float
    tflops: float
    memory_gb: float


def step_seconds(plan: Plan, rates: Rates, sync_bytes: float) -> dict[str, float]:
    """For prompts and answers of `bench`'s median lengths, with no sample skipped."""
    parts = {
        "generation": _generation(plan, rates),
        "training": _training(plan, rates),
        "weight_sync": sync_bytes / rates.network_gb / 1e9,
    }
    overlaps = plan.config.rollout.max_lag and plan.layout.rollout_ranks
    work = parts["generation"], parts["training"]
    return parts | {"step": (max(work) if overlaps else sum(work)) + parts["weight_sync"]}


def lengths(plan: Plan) -> tuple[int, int]:
    config = plan.config
    answer = config.bench.median_tokens or max(1, config.rollout.max_new_tokens // 2)
    return min(config.bench.prompt_tokens, config.data.max_prompt_tokens), answer


def _width(plan: Plan) -> int:
    return 4 if plan.config.system.full_precision(not plan.accelerator) else 2


def _generation(plan: Plan, rates: Rates) -> float:
    """For each token, a rank reads its weights and its sequences' caches, and computes its part."""
    config, shape, ranks = plan.config, plan.shape, plan.layout.engine.ranks
    prompt, answer = lengths(plan)
    sequences = math.ceil(config.prompts_per_step * config.selection.candidates / len(plan.layout.engines))
    one_cache = _width(plan) * shape.cache_per_token(ranks) * (prompt + answer)
    at_once = max(1, min(config.system.engine_sequences, int(plan.peaks["generating"]["engine's cache"] / one_cache)))
    passes = math.ceil(sequences / at_once) * answer
    read = passes * plan.peaks["generating"]["engine's weights"] + sequences * answer * one_cache / 2
    flops = sequences * shape.training_flops(prompt, [answer]) / 3 / ranks
    reduced = 4 * (ranks - 1) / ranks * shape.config.num_hidden_layers * shape.config.hidden_size * _width(plan)
    return (
        read / rates.memory_gb / 1e9
        + flops / rates.tflops / 1e12
        + sequences * answer * reduced / rates.network_gb / 1e9
    )


def _training(plan: Plan, rates: Rates) -> float:
    config, shape, layout, width = plan.config, plan.shape, plan.layout, _width(plan)
    prompt, answer = lengths(plan)
    trainers, size = len(layout.trainers), config.selection.group_size
    tokens = config.prompts_per_step * (prompt + size * answer) / trainers
    micro_batches = math.ceil(tokens / config.system.micro_batch(not plan.accelerator))
    forwards = 1 + config.system.activation_checkpointing + bool(config.loss.kl_weight)
    flops = config.prompts_per_step * shape.training_flops(prompt, [answer] * size) / trainers * (forwards + 2) / 3

    experts = sum(shape.count(name) for name in shape.parameters if holds_experts(name))
    row_parts = layout.shards // layout.expert_ranks
    foreign = (shape.count() - experts) * (1 - 1 / layout.shards) + experts / layout.expert_ranks * (1 - 1 / row_parts)
    gathers = 2 + bool(config.loss.kl_weight)
    sent = foreign * (width + 4 if layout.keeps_gathered else micro_batches * (gathers * width + 4))
    sent += 2 * 4 * shape.count() / layout.shards * (1 - 1 / layout.copies)
    if layout.expert_ranks > 1:
        routed = tokens * shape.config.num_experts_per_tok * shape.config.hidden_size * width
        sent += 2 * (forwards + 1) * routed * experts / shape.experts_in_a_layer
    return config.optimizer.updates_per_step * (flops / rates.tflops / 1e12 + sent / rates.network_gb / 1e9)
