"""An estimate of the memory that one rank needs, in bytes by part."""

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.models.shape import ModelShape
from reasoning_grpo.models.weights import holds_experts
from reasoning_grpo.training.logprobs import CPU_CHUNK_LOGITS, DEVICE_CHUNK_LOGITS

# Libraries, kernels and communication buffers. Both are rough, and the accelerator's is unmeasured.
CPU_RUNTIME = 0.6 * 2**30
DEVICE_RUNTIME = 3 * 2**30
Parts = dict[str, float]


def peaks(config: Config, shape: ModelShape, layout: EngineLayout, accelerator: float | None) -> dict[str, Parts]:
    """What a rank holds while it trains, and while it generates."""
    on_cpu, shared = accelerator is None, not config.system.rollout_ranks
    runtime = {"runtime": CPU_RUNTIME if on_cpu else DEVICE_RUNTIME}
    kept, engine = _kept(config, shape), _engine(config, shape, layout, accelerator)
    awake = {"engine's weights": engine["engine's weights"]} if on_cpu and shared else {}  # no sleep on a CPU
    return {
        "training": runtime | kept | _passing(config, shape, on_cpu) | awake,
        "generating": runtime | (kept if shared else {}) | engine | _reload(config, shape, layout, on_cpu),
    }


def _kept(config: Config, shape: ModelShape) -> Parts:
    shard = shape.count(shards=config.system.shards)
    copies = {"reference model": config.loss.kl_weight, "earlier weights": config.rollout.max_lag}
    return {"weights and Adam's state": 12 * shard} | {name: 4 * shard for name, held in copies.items() if held}


def _passing(config: Config, shape: ModelShape, on_cpu: bool) -> Parts:
    system, layers = config.system, shape.config.num_hidden_layers
    width = 4 if system.full_precision(on_cpu) else 2
    tokens = max(system.micro_batch(on_cpu), config.max_sequence_length)
    per_layer = shape.activations_per_token()
    saved = layers * shape.config.hidden_size + per_layer if system.activation_checkpointing else layers * per_layer
    logits = min(tokens * shape.config.vocab_size, CPU_CHUNK_LOGITS if on_cpu else DEVICE_CHUNK_LOGITS)
    parts: Parts = {
        "gradients": 4 * shape.count(shards=system.shards),
        "activations": tokens * saved * width,
        "logits": 3 * 4 * logits,
    }
    if system.training_ranks > 1 or width != 4:
        outside = shape.count() - shape.count("model.layers.")
        layer, padded = shape.count(shape.last_layer), system.shards * shape.count(shape.last_layer, system.shards)
        # Weights and their gradients, the next layer on its way, and gradients in fp32 for the reduction.
        parts["gathered layers"] = 2 * width * (outside + layer) + width * padded + 4 * max(padded, outside)
    return parts


def _engine(config: Config, shape: ModelShape, layout: EngineLayout, accelerator: float | None) -> Parts:
    system = config.system
    width = 4 if system.full_precision(accelerator is None) else 2
    weights = width * shape.count() / layout.ranks
    one_sequence = width * shape.cache_per_token(layout.ranks) * config.max_sequence_length
    given = system.engine_memory * accelerator - weights if accelerator else system.engine_cpu_cache_gib * 2**30
    return {"engine's weights": weights, "engine's cache": max(given, one_sequence)}


def _reload(config: Config, shape: ModelShape, layout: EngineLayout, on_cpu: bool) -> Parts:
    """vLLM holds a module's incoming tensors whole until the last has come, and then builds the module anew."""
    width = 4 if config.system.full_precision(on_cpu) else 2
    experts = sum(shape.count(name) for name in shape.parameters if holds_experts(name) and shape.last_layer in name)
    incoming = max(experts / (layout.ranks if layout.expert_parallel else 1), shape.count("model.embed_tokens."))
    return {"weights being reloaded": 2 * width * incoming}
