"""Choose the layout: what the keys leave open follows from the sizes of the model and the device."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from reasoning_grpo.config.engine_options import lowered_precisions
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.devices import accelerator_bytes, compute_dtype
from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.errors import BadInput

if TYPE_CHECKING:
    from reasoning_grpo.models.shape import ModelShape

# The most of an engine's memory that weights may take, so that the rest can hold its cache.
WEIGHTS_SHARE = 0.75
# The most of a device that gathered weights and their gradients may take: the whole model's, or one layer's experts'.
GATHERED_SHARE = 0.2
VALUE_BYTES = {"bfloat16": 2, "fp16": 2, "fp8": 1, "nvfp4": 0.5 + 1 / 16}  # nvfp4 has a scale per 16 values


def choose_layout(system: SystemConfig, model_folder: Path, offers_shards: bool = False) -> Layout:
    """`offers_shards` says whether a custom trainer has `sharded_weights`."""
    if system.ranks == 1 and not accelerator_bytes(system):
        return Layout(1, keeps_gathered=bool(system.keep_gathered))
    from reasoning_grpo.models.shape import model_shape  # slow to import

    shape, accelerator = model_shape(model_folder), accelerator_bytes(system)
    width = compute_dtype(system, on_cpu=not accelerator).itemsize
    engine = _engine_layout(system, shape, width, accelerator)
    if system.has_custom_trainer and not offers_shards:  # each rank gives whole weights, however it stores them
        return Layout(system.ranks, system.rollout_ranks, engine=engine)
    room = GATHERED_SHARE * rank_bytes(system)
    fits = (width + 4) * shape.count() <= room
    keeps_gathered = fits if system.keep_gathered is None else system.keep_gathered
    # A custom trainer may lack expert parallelism, so it gets that only if system.expert_ranks asks.
    crowded = not system.has_custom_trainer and (2 * width + 4) * shape.experts_in_a_layer > room
    return Layout(
        system.ranks,
        system.rollout_ranks,
        system.shards,
        _expert_ranks(system, shape, crowded),
        keeps_gathered,
        engine,
    )


def require_possible_layout(system: SystemConfig, model_folder: Path) -> None:
    """Check before any rank starts. Only a parallelism that the keys ask for can be impossible."""
    if max(system.expert_ranks or 1, system.engine_tensor_parallel or 1) > 1:
        choose_layout(system, model_folder)


def rank_bytes(system: SystemConfig) -> float:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return accelerator_bytes(system) or host / system.ranks_per_node


def engine_weight_bytes(system: SystemConfig, shape: "ModelShape", width: int) -> float:
    """Size a whole engine's weights. vLLM quantizes only the layers' projections."""
    quantized = sum(
        rows * length for name, (rows, length) in shape.parameters.items() if "_proj" in name and length > 1
    )
    return width * (shape.count() - quantized) + _engine_width(system, "linear", width) * quantized


def cache_token_bytes(system: SystemConfig, shape: "ModelShape", width: int, engine_ranks: int) -> float:
    """Size one token in the key-value cache of one rank."""
    return _engine_width(system, "attn", width) * shape.cache_per_token(engine_ranks)


def _engine_width(system: SystemConfig, part: str, width: int) -> float:
    is_vllm = system.engine in ("auto", "vllm")
    lowered = lowered_precisions(system.engine_options) if is_vllm else {}
    return VALUE_BYTES[lowered[part]] if part in lowered else width


def _expert_ranks(system: SystemConfig, shape: "ModelShape", crowded: bool) -> int:
    if not shape.experts:
        return 1
    if system.expert_ranks is None:
        return math.gcd(system.shards, shape.experts) if crowded else 1
    if shape.experts % system.expert_ranks:
        raise BadInput(
            f"system.expert_ranks={system.expert_ranks} does not divide the model's {shape.experts} experts. "
            f"The most that suits these ranks is {math.gcd(system.shards, shape.experts)}."
        )
    return system.expert_ranks


def _engine_layout(system: SystemConfig, shape: "ModelShape", width: int, accelerator: float | None) -> EngineLayout:
    ranks = system.engine_tensor_parallel
    is_undivided = system.engine == "transformers" or system.engine_devices
    if ranks == 1 or system.generating_ranks == 1 or is_undivided or not (ranks or accelerator):
        return EngineLayout()
    heads = shape.config.num_attention_heads
    key_heads = getattr(shape.config, "num_key_value_heads", heads)
    possible = [
        size
        for size in range(1, heads + 1)
        if system.generating_ranks % size == heads % size == 0 and (key_heads % size == 0 or size % key_heads == 0)
    ]
    if ranks is None:
        room = WEIGHTS_SHARE * system.engine_memory * (accelerator or 0)
        weights = engine_weight_bytes(system, shape, width)
        ranks = next((size for size in possible if weights / size <= room), possible[-1])
    elif ranks not in possible:
        raise BadInput(
            f"system.engine_tensor_parallel={ranks} does not divide the model's {heads} attention heads and "
            f"{key_heads} key heads. Choose from {', '.join(map(str, possible))}."
        )
    return EngineLayout(ranks, system.engine_expert_parallel and shape.experts >= ranks > 1)
