"""A small random model of the benchmark's architecture, and a recipe for it on the same ranks."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from reasoning_grpo.config import Config, changed
from reasoning_grpo.launch.memory import layout_with_sleep
from reasoning_grpo.models.families import family_of
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import plain_config
from reasoning_grpo.tools.bench.fixed_work import fixed_config

PROMPT_TOKENS, LONGEST_PROMPT, COMPLETION_TOKENS = 16, 160, 8
STOP_IDS = [0, 2, 3]
# It moves the log-probs by much more than the guard's limit in bfloat16, so a failed sync shows.
LEARNING_RATE = 2e-3


def miniature_config(config: Config, real_model: Path | None, seconds: float) -> Config:
    system = config.system
    engine_ranks = system.engine_tensor_parallel or 1
    as_real: dict[str, Any] = {}
    if real_model:  # lay the miniature out as the real model would be
        layout = layout_with_sleep(config, real_model)
        engine_ranks = layout.engine.ranks
        as_real["system.engine_sleeps"] = layout.engine.sleeps
        if not system.has_custom_trainer:  # a custom trainer gets only the parallelism that the keys ask for
            as_real |= {"system.expert_ranks": layout.expert_ranks, "system.keep_gathered": layout.keeps_gathered}
    small = {
        "prompts_per_step": max(4, system.generating_ranks // engine_ranks),
        "data.max_prompt_tokens": LONGEST_PROMPT,
        "bench.prompt_tokens": PROMPT_TOKENS,
        "rollout.max_new_tokens": COMPLETION_TOKENS,
        "rollout.max_logprob_gap": None,
        "selection.group_size": 4,
        "selection.candidates": 4,
        "selection.min_candidates": None,
        "selection.bounds": None,
        "optimizer.learning_rate": LEARNING_RATE,
        "optimizer.warmup_steps": 0,
        "optimizer.updates_per_step": 1,
        "optimizer.mini_batches": 1,
        "optimizer.dither": False,
        "system.engine_tensor_parallel": engine_ranks,
        "system.profile_steps": (),
        "system.trackers": (),
        "system.stall_seconds": min(max(system.stall_seconds, 2 * seconds), 7000),  # a check's own limit comes first
        "bench.median_tokens": None,
        "bench.min_tokens": 2,
        "bench.spread": 0.5,
        "bench.problem_spread": 0,
        "bench.accuracy": 0.5,
        "bench.turns": 1,
    }
    return fixed_config(changed(config, small | as_real), timed_steps=3)


def save_miniature(config: Config, real_model: Path | None, folder: Path) -> None:
    """Shrink the real model, or else a Llama. The head size stays, since it selects the attention kernels."""
    real = plain_config(real_model) if real_model else AutoConfig.for_model("llama")
    family = family_of(real.model_type)
    engine_ranks = config.system.engine_tensor_parallel or 1
    heads, head_size = 2 * engine_ranks, model_shape(real_model).head_size if real_model else 64
    sizes: dict[str, Any] = {
        "vocab_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": engine_ranks,
        "hidden_size": heads * head_size,
        "intermediate_size": 128 * engine_ranks,
        "head_dim": getattr(real, "head_dim", None) if family.has_latent_attention else head_size,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    if experts := family.experts:
        sizes |= dict.fromkeys(experts.count_keys, math.lcm(8, engine_ranks, config.system.expert_ranks or 1))
        sizes[experts.width_key] = 128 * (1 if config.system.engine_expert_parallel else engine_ranks)
        sizes |= {"num_experts_per_tok": 2, "hidden_size": 256}
    if family.has_latent_attention:
        sizes["num_key_value_heads"] = heads
    sizes |= {name: value for name, value in family.miniature.items() if getattr(real, name) is not None}
    sizes["initializer_range"] = sizes["hidden_size"] ** -0.5
    sizes["sliding_window"] = None  # the real model's window is longer than any sequence
    settings = real.to_dict()
    settings |= {name: value for name, value in sizes.items() if name in settings}
    settings.pop("layer_types", None)
    logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(type(real).from_dict(settings), dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=True, top_k=2, top_p=0.5)  # which an engine must ignore
    model.save_pretrained(folder)
