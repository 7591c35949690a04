"""Which of vLLM's arguments system.engine_options may set, and what they do to the logged precisions."""

import os
from fnmatch import fnmatchcase
from typing import Any

from reasoning_grpo.config.keys import Conflict

KEY = "system.engine_options"
# Patterns of names, by the reason for refusing them.
REFUSED = {
    "it changes what is sampled, or the log-probs that the trainer is given": (
        "logprobs_mode max_logprobs *generation_config logits_processors seed watermark_config "
        "structured_outputs_config reasoning_* diffusion_config enable_trace_replay"
    ),
    "the engine must run the trainer's model on token ids": (
        "model model_weights model_class_overrides hf_* *revision load_format runner convert *lora* "
        "*tokenizer* trust_remote_code kv_transfer_config weight_transfer_config"
    ),
    "the ranks are laid out by system.engine_tensor_parallel and system.engine_expert_parallel": (
        "*_parallel_size data_parallel_* enable_expert_parallel enable_elastic_ep *eplb* expert_placement_strategy "
        "distributed_executor_backend device_ids nnodes node_rank master_*"
    ),
    "the precision is set by system.precision, or by the options quantization and kv_cache_dtype": (
        "dtype quantization_config"
    ),
    "the length is data.max_prompt_tokens + rollout.max_new_tokens": "max_model_len",
    "that is set by system.engine_sleeps": "enable_sleep_mode",
}
REFUSED_ATTENTION = {
    "use_non_causal": "it changes what is sampled",
    "use_prefill_query_quantization": "the log would not show its precision",
}
# For each option that lowers a precision: the part that it lowers, and MLPerf's name for each value.
LOWERING = {
    "quantization": ("linear", {"fp8": "fp8"}),
    "kv_cache_dtype": (
        "attn",
        {"bfloat16": "bfloat16", "float16": "fp16", "nvfp4": "nvfp4"}
        | dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e5m2"], "fp8"),
    ),
}


def require_allowed_options(options: dict[str, Any]) -> None:
    """Refuse what our vLLM engine must not be given. A custom engine decides what its options mean."""
    for name, value in options.items():
        for reason, patterns in REFUSED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise Conflict(KEY, f"{KEY}.{name} is refused, because {reason}. Leave it out")
        if name in LOWERING and value not in (None, "auto", *LOWERING[name][1]):
            raise Conflict(
                KEY,
                f"{KEY}.{name}={value} has a precision that the log cannot name. "
                f"Choose from {', '.join(LOWERING[name][1])}",
            )
    if options.get("kv_offloading_backend", "native") != "native":
        raise Conflict(
            KEY, f"{KEY}.kv_offloading_backend is refused, because a sync cannot clear its cache. Use native"
        )
    for name, reason in REFUSED_ATTENTION.items():
        if _attention_config(options).get(name):
            raise Conflict(KEY, f"{KEY}.attention_config.{name} is refused, because {reason}. Leave it out")


def lowered_precisions(options: dict[str, Any]) -> dict[str, str]:
    return {part: names[options[name]] for name, (part, names) in LOWERING.items() if options.get(name) in names}


def speculates_with(options: dict[str, Any]) -> bool:
    """Test for speculative decoding, which keeps the distribution but not the seeded draws."""
    return any(value and name.startswith(("spec_", "speculative_")) for name, value in options.items())


def other_random_numbers(options: dict[str, Any]) -> list[str]:
    """Name the settings under which vLLM leaves the sampling rule."""
    settings = {
        f"{KEY}.use_fp64_gumbel": options.get("use_fp64_gumbel"),
        "VLLM_USE_V2_MODEL_RUNNER=0": os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0",
    }
    return [name for name, is_set in settings.items() if is_set]


def names_attention_backend(options: dict[str, Any]) -> bool:
    """Test for a backend in `attention_config`, beside which vLLM refuses `attention_backend`."""
    return "backend" in _attention_config(options)


def _attention_config(options: dict[str, Any]) -> dict[str, Any]:
    attention = options.get("attention_config")
    return attention if isinstance(attention, dict) else {}
