"""Estimate the memory that one rank needs, in bytes by part, and from that whether its engine must sleep."""

import math
from dataclasses import replace
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.devices import accelerator_bytes, compute_dtype
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.launch.sizing import cache_token_bytes, choose_layout, engine_weight_bytes
from reasoning_grpo.models.families import FAMILIES
from reasoning_grpo.models.shape import ModelShape, model_shape
from reasoning_grpo.models.weights import holds_experts
from reasoning_grpo.training.fsdp.logprobs import SLICES, chunk_logits

# Libraries, kernels and communication buffers. Both are rough, and the accelerator's is unmeasured.
CPU_RUNTIME = 0.6 * 2**30
DEVICE_RUNTIME = 3 * 2**30
USABLE_SHARE = 0.9  # of a device; the rest is for the estimate's error
CACHE_BLOCK_TOKENS = 128  # the largest blocks in which our engines keep their caches
Parts = dict[str, float]


def peaks(config: Config, shape: ModelShape, layout: Layout, accelerator: float | None) -> dict[str, Parts]:
    """Return what a rank holds while it trains, while it generates, and while it saves the passing weights."""
    on_cpu, colocated = accelerator is None, not layout.rollout_ranks
    width = compute_dtype(config.system, on_cpu).itemsize
    runtime = {"runtime": CPU_RUNTIME if on_cpu else DEVICE_RUNTIME}
    kept, engine = _persistent(config, shape, layout, width), _engine(config, shape, layout, width, accelerator)
    awake: Parts = {}
    is_vllm = config.system.engine != "transformers"
    if colocated and is_vllm and not layout.engine.sleeps:
        awake = engine
    elif colocated and (on_cpu or not is_vllm):  # neither can sleep, but the Transformers engine frees its cache
        awake = {"engine's weights": engine["engine's weights"]}
    return {
        "training": runtime | kept | _transient(config, shape, layout, width, on_cpu) | awake,
        "generating": runtime | (kept if colocated else {}) | engine | _reload(shape, layout, width),
        "saving": runtime | kept | (engine if colocated else {}) | _saving(config, shape, layout, width),
    }


def _shard(shape: ModelShape, layout: Layout, prefix: str = "") -> int:
    """Count the values in rank 0's shard, to whose size FSDP pads the others."""
    total = 0
    for name, (rows, length) in shape.parameters.items():
        if name.startswith(prefix) and holds_experts(name):
            height = shape.expert_rows(name)
            experts, held = layout.local_expert_rows(0, rows, height)
            total += len(experts) * len(held) * length // height
        elif name.startswith(prefix):
            total += len(layout.local_rows(0, rows)) * length
    return total


def _gathered(shape: ModelShape, layout: Layout, prefix: str = "") -> float:
    """Count the values that a rank gathers. Under expert parallelism, it gathers only its local experts."""
    experts = sum(shape.count(name) for name in shape.parameters if name.startswith(prefix) and holds_experts(name))
    return shape.count(prefix) - experts + experts / layout.expert_ranks


def _is_sharded(layout: Layout, width: int) -> bool:
    return len(layout.trainers) > 1 or width != 4


def _persistent(config: Config, shape: ModelShape, layout: Layout, width: int) -> Parts:
    shard = _shard(shape, layout)
    parts: Parts = {"weights and Adam's state": 12 * shard}
    if config.loss.kl_weight:
        stays = layout.keeps_gathered and _is_sharded(layout, width)
        parts["reference model"] = 4 * shard + (width * _gathered(shape, layout) if stays else 0)
    return parts


def _transient(config: Config, shape: ModelShape, layout: Layout, width: int, on_cpu: bool) -> Parts:
    system, layers = config.system, shape.config.num_hidden_layers
    tokens = max(system.micro_batch(on_cpu), config.max_sequence_length)
    per_layer = shape.activations_per_token()
    saved = layers * shape.config.hidden_size + per_layer if system.activation_checkpointing else layers * per_layer
    gradients: Parts = {"gradients": 4 * _shard(shape, layout)}
    forward: Parts = {"activations": tokens * saved * width, "logits": _logits(config, shape, tokens, width, on_cpu)}
    if not _is_sharded(layout, width):
        return gradients | forward

    outside, layer = shape.count() - shape.count("model.layers."), _gathered(shape, layout, shape.last_layer)
    padded = layer if layout.expert_ranks > 1 else layout.shards * _shard(shape, layout, shape.last_layer)
    head = shape.config.vocab_size * shape.config.hidden_size
    if layout.keeps_gathered:  # with a whole gradient in fp32
        held = (width + 4) * _gathered(shape, layout)
        gathered = [held + width * head, held + (width + 4) * padded, held + 4 * outside]
    else:  # a layer has its gradient, the next layer on its way, and two gradients in fp32 for the reduction
        held = width * (outside + head)
        gathered = [
            held + width * head,
            held + 2 * width * layer + (width + 8) * padded,
            (width + 4) * outside + 4 * padded,
        ]
    # The peak is at one of three moments of the backward pass: its start, a layer, or its end.
    beside = [forward, {"activations": forward["activations"]}, {}]
    moments = [parts | {"gathered weights": size} for parts, size in zip(beside, gathered, strict=True)]
    return gradients | max(moments, key=lambda parts: sum(parts.values()))


def _logits(config: Config, shape: ModelShape, tokens: int, width: int, on_cpu: bool) -> int:
    """Size the head's buffer, and the slice of it that the plain softmax holds in fp32."""
    logits = min(tokens * shape.config.vocab_size, chunk_logits(on_cpu))
    has_kernels = config.system.compile and not on_cpu
    return width * logits + (0 if has_kernels else 4 * min(logits, chunk_logits(on_cpu) // SLICES))


def _saving(config: Config, shape: ModelShape, layout: Layout, width: int) -> Parts:
    """Size the largest dense tensor or bucket of experts in fp32, twice: the one before is held until it has come."""
    if not _is_sharded(layout, width):
        return {}
    layer = 4 * shape.experts_in_a_layer
    experts = min(layer, max(config.system.sync_bucket_mib * 2**20, layer / max(shape.experts, 1)))
    return {"gathered weights": 2 * max(experts, 4 * shape.count("model.embed_tokens."))}


def _engine(config: Config, shape: ModelShape, layout: Layout, width: int, accelerator: float | None) -> Parts:
    system, ranks = config.system, layout.engine.ranks
    weights = engine_weight_bytes(system, shape, width) / ranks
    if layout.engine.cache_bytes:  # otherwise the workspace comes out of the cache
        return {
            "engine's weights": weights,
            "engine's cache": layout.engine.cache_bytes,
            "engine's workspace": DEVICE_RUNTIME,
        }
    cache = system.engine_memory * accelerator - weights if accelerator else system.engine_cpu_cache_gib * 2**30
    if system.engine == "transformers":  # vLLM takes all that it is given
        cache = min(cache, _usable_cache(config, shape, ranks, width))
    one_sequence = cache_token_bytes(system, shape, width, ranks) * config.max_sequence_length
    return {"engine's weights": weights, "engine's cache": max(cache, one_sequence)}


def _usable_cache(config: Config, shape: ModelShape, engine_ranks: int, width: int) -> int:
    """Size the cache of a full batch of the longest sequences. An engine keeps one more block to itself."""
    system = config.system
    sequences = system.engine_sequences
    if system.engine != "transformers" and isinstance(given := system.engine_options.get("max_num_seqs"), int):
        sequences = given
    blocks = sequences * math.ceil(config.max_sequence_length / CACHE_BLOCK_TOKENS) + 1
    return math.ceil(blocks * CACHE_BLOCK_TOKENS * cache_token_bytes(system, shape, width, engine_ranks))


def _reload(shape: ModelShape, layout: Layout, width: int) -> Parts:
    """Size a reload. vLLM holds a module's incoming tensors until the last has come, and then rebuilds it."""
    experts = shape.experts_in_a_layer / (layout.engine.ranks if layout.engine.expert_parallel else 1)
    return {"weights being reloaded": 2 * width * max(experts, shape.count("model.embed_tokens."))}


def layout_with_sleep(config: Config, model_folder: Path, offers_shards: bool = False) -> Layout:
    """Keep an engine awake if training leaves room for all the cache that it can use, since a wake maps that anew."""
    system, layout = config.system, choose_layout(config.system, model_folder, offers_shards)
    as_asked = replace(layout, engine=replace(layout.engine, sleeps=system.engine_sleeps is not False))
    device_bytes = accelerator_bytes(system)
    if system.engine_sleeps or not device_bytes or system.rollout_ranks or system.has_custom_engine:
        return as_asked
    shape, ranks = model_shape(model_folder), layout.engine.ranks
    if shape.config.model_type not in FAMILIES:
        return as_asked

    width = compute_dtype(system, on_cpu=False).itemsize
    cache = _usable_cache(config, shape, ranks, width)
    share = (engine_weight_bytes(system, shape, width) / ranks + cache + DEVICE_RUNTIME) / device_bytes
    if share > system.engine_memory:
        return as_asked
    awake = replace(layout, engine=replace(layout.engine, sleeps=False, memory_share=share, cache_bytes=cache))
    if system.engine_sleeps is False:
        return awake
    if system.has_custom_trainer:  # its memory is unknown
        return as_asked
    fits = all(
        sum(parts.values()) <= USABLE_SHARE * device_bytes
        for parts in peaks(config, shape, awake, device_bytes).values()
    )
    return awake if fits else as_asked
