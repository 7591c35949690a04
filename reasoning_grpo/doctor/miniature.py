"""A small random model of the benchmark's architecture, and a recipe for it on the same ranks."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from reasoning_grpo.config import Config, changed
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.tuning.fixed_work import fixed_config

PROMPT_TOKENS, ANSWER_TOKENS = 16, 8
# It moves the log-probs by much more than the guard's limit in bfloat16, so a failed sync shows.
LEARNING_RATE = 2e-3


def miniature_config(config: Config, real_model: Path | None) -> Config:
    system = config.system
    engine_ranks, as_real = system.engine_tensor_parallel or 1, {}
    if real_model:  # or a small model would be laid out in another way
        layout = choose_layout(system, real_model)
        engine_ranks = layout.engine.ranks
        as_real = {"system.expert_ranks": layout.expert_ranks, "system.keep_gathered": layout.keeps_gathered}
    small = {
        "prompts_per_step": max(4, system.generating_ranks // engine_ranks),
        "data.max_prompt_tokens": PROMPT_TOKENS,
        "rollout.max_new_tokens": ANSWER_TOKENS,
        "rollout.max_logprob_gap": None,
        "selection.group_size": 4,
        "selection.candidates": 4,
        "selection.min_candidates": None,
        "selection.bounds": None,
        "optimizer.learning_rate": LEARNING_RATE,
        "optimizer.warmup_steps": 0,
        "optimizer.updates_per_step": 1,
        "system.engine_tensor_parallel": engine_ranks,
        "system.profile_steps": (),
        "system.trackers": (),
        "system.stall_seconds": 7000,  # each check has a limit of its own
        "bench.median_tokens": None,
        "bench.min_tokens": 2,
        "bench.problem_spread": 0,
        "bench.accuracy": 0.5,
    }
    return fixed_config(changed(config, small | as_real), timed_steps=3)


def save_miniature(config: Config, real_model: Path | None, folder: Path) -> None:
    """Heads keep their size, since that chooses the attention kernels. Without a real model it is a Llama."""
    real = AutoConfig.from_pretrained(real_model) if real_model else AutoConfig.for_model("llama")
    engine_ranks = config.system.engine_tensor_parallel or 1
    heads, head_size = 2 * engine_ranks, model_shape(real_model).head_size if real_model else 64
    sizes: dict[str, Any] = {
        "vocab_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": engine_ranks,
        "hidden_size": heads * head_size,
        "intermediate_size": 128 * engine_ranks,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    if real_model and model_shape(real_model).experts:
        experts = math.lcm(8, engine_ranks, config.system.expert_ranks or 1)
        sizes |= dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], experts)
        sizes |= {"moe_intermediate_size": 128 * (1 if config.system.engine_expert_parallel else engine_ranks)}
        sizes |= {
            "num_experts_per_tok": 2,
            "first_k_dense_replace": 1,
            "n_group": 2,
            "topk_group": 2,
            "hidden_size": 256,
        }
    if hasattr(real, "kv_lora_rank"):
        sizes |= {"num_key_value_heads": heads, "q_lora_rank": real.q_lora_rank and 128}
    sizes["initializer_range"] = sizes["hidden_size"] ** -0.5
    settings = real.to_dict()
    settings |= {name: value for name, value in sizes.items() if name in settings}
    for name in ("quantization_config", "auto_map", "layer_types", "num_nextn_predict_layers", "random_weights"):
        settings.pop(name, None)
    logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(type(real).from_dict(settings), dtype=torch.float32).save_pretrained(folder)
