"""One record for each family of models that can be trained. No other module knows an architecture by its name.

The trainer applies the attention mask and the output projection itself. So a family belongs here only once the tests
compare its gradients with those of the unmodified model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]  # a model's config.json


@dataclass(frozen=True)
class Experts:
    count_keys: tuple[str, ...]  # the config's names for the number of experts per layer
    width_key: str = "moe_intermediate_size"
    shared_count_key: str | None = None  # for shared experts, which every token passes through
    # A checkpoint's names for what Transformers calls `mlp`, and for an expert's gate, up and down projections.
    block: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    experts: Experts | None = None
    has_latent_attention: bool = False
    sliding_window: Callable[[Settings], int | None] = lambda settings: None
    without_noise: Settings = field(default_factory=dict)  # switches off what would make training differ from sampling
    for_vllm: Settings = field(default_factory=dict)  # makes vLLM compute as Transformers does
    miniature: Settings = field(default_factory=dict)  # what else `doctor` must shrink


def _qwen_window(settings: Settings) -> int | None:
    return settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None


# By model_type.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(sliding_window=lambda settings: settings.get("sliding_window", 4096)),
    "mixtral": Family(
        Experts(("num_local_experts",), "intermediate_size", block="block_sparse_moe", matrices=("w1", "w3", "w2")),
        sliding_window=lambda settings: settings.get("sliding_window"),
        without_noise={"router_jitter_noise": 0.0},
    ),
    "qwen2": Family(sliding_window=_qwen_window),
    "qwen3": Family(sliding_window=_qwen_window),
    "qwen3_moe": Family(Experts(("num_experts", "num_local_experts")), sliding_window=_qwen_window),
    "deepseek_v3": Family(
        Experts(("n_routed_experts",), shared_count_key="n_shared_experts"),
        has_latent_attention=True,
        for_vllm={"moe_router_dtype": "float32"},  # in bfloat16 some tokens would go to other experts
        miniature={"first_k_dense_replace": 1, "n_group": 2, "topk_group": 2, "q_lora_rank": 128},
    ),
}


def family_of(model_type: str) -> Family:
    """Look up a family. An unknown model can still be evaluated, and is treated as a plain dense model."""
    return FAMILIES.get(model_type, Family())
