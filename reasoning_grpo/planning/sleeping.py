"""Whether an engine must sleep while the trainer uses its device. Each wake maps the engine's whole cache anew."""

from dataclasses import replace
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.devices import accelerator_bytes, compute_dtype
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.models.families import FAMILIES
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.planning.memory import DEVICE_RUNTIME, peaks

USABLE_SHARE = 0.9  # the rest is for the estimate's error


def layout_with_sleep(config: Config, model_folder: Path) -> Layout:
    """An engine stays awake if the room that training leaves holds a whole cache for each of its sequences."""
    system, layout = config.system, choose_layout(config.system, model_folder)
    if system.engine_sleeps is not None:
        return replace(layout, engine=replace(layout.engine, sleeps=system.engine_sleeps))
    device_bytes = accelerator_bytes(system)
    if not device_bytes or system.rollout_ranks or system.has_own_trainer or system.has_own_engine:
        return layout
    shape = model_shape(model_folder)
    if shape.config.model_type not in FAMILIES:
        return layout
    held = peaks(config, shape, layout, device_bytes)
    room = min(USABLE_SHARE * device_bytes - sum(held["training"].values()), system.engine_memory * device_bytes)
    token_bytes = compute_dtype(system, on_cpu=False).itemsize * shape.cache_per_token(layout.engine.ranks)
    cache = system.engine_sequences * config.max_sequence_length * token_bytes
    if held["generating"]["engine's weights"] + cache + DEVICE_RUNTIME > room:
        return layout
    return replace(layout, engine=replace(layout.engine, sleeps=False, memory_share=room / device_bytes))
