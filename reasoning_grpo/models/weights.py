"""Weights under their checkpoint names: the form that files, the trainer and engines agree on."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.families import FAMILIES, family_of
from reasoning_grpo.models.files import RUNNING_SETTINGS, STORAGE_SETTINGS, model_settings

WeightStream = Iterable[tuple[str, Tensor]]
Checksums = dict[str, Tensor]
Bucket = list[tuple[str, Tensor]]
# An expert's matrices, by the name of the block that holds it.
_EXPERT_MATRICES = {one.experts.block: one.experts.matrices for one in FAMILIES.values() if one.experts}


class Rows(NamedTuple):
    """Some or all of the rows of one of a checkpoint's tensors."""

    name: str
    view: Tensor
    first_row: int = 0


def empty_model(folder: Path, **options: Any) -> Any:
    """The model with its tensors on the meta device, where they take no memory."""
    with init_empty_weights(include_buffers=True):  # or each tensor would be made on the host first
        model = blank_model(folder, torch.float32, **options)
    model.tie_weights()
    return model


def blank_model(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    """The model without its weights, and unquantised however they are stored."""
    return AutoModelForCausalLM.from_config(plain_config(folder), dtype=dtype, **options)


def stored_config(folder: Path) -> Any:
    settings = {name: value for name, value in model_settings(folder).items() if name not in RUNNING_SETTINGS}
    return AutoConfig.for_model(**settings)


def plain_config(folder: Path) -> Any:
    config = stored_config(folder)
    for name in STORAGE_SETTINGS:
        vars(config).pop(name, None)
    config.update(family_of(config.model_type).without_noise)
    return config


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied output projection is stored as the embedding."""
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    return {stored_name(name, model): tensor for name, tensor in tensors.items()}


def stored_name(name: str, model: Any) -> str:
    experts = family_of(model.config.model_type).experts
    return name.replace(".mlp.", f".{experts.block}.") if experts else name


def holds_experts(name: str) -> bool:
    return name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def checkpoint_views(name: str, tensor: Tensor, first_expert: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Transformers stacks a layer's experts in one tensor; checkpoints hold each matrix apart."""
    if not holds_experts(name):
        yield name, tensor
        return
    for expert, rows in enumerate(tensor, first_expert):
        matrices = expert_matrices(name, expert)
        yield from zip(matrices, rows.chunk(len(matrices)), strict=True)


def expert_matrices(name: str, expert: int) -> list[str]:
    """The checkpoint's names for one expert's part of a stacked tensor, from its first rows to its last."""
    layer, _, stacked = name.rpartition(".")
    gate, up, down = _EXPERT_MATRICES.get(layer.split(".")[-2], _EXPERT_MATRICES["mlp"])
    matrices = (gate, up) if stacked == "gate_up_proj" else (down,)
    return [f"{layer}.{expert}.{matrix}.weight" for matrix in matrices]


def checkpoint_tensors(model: Any, own_experts: Callable[[int], range] = range) -> dict[str, Tensor]:
    """`own_experts` picks from a layer's count of experts."""
    views: dict[str, Tensor] = {}
    for name, tensor in stored_tensors(model).items():
        own = own_experts(len(tensor)) if holds_experts(name) else None
        views.update(
            checkpoint_views(name, tensor)
            if own is None
            else checkpoint_views(name, tensor[own.start : own.stop], own.start)
        )
    return views


def require_complete(weights: WeightStream, expected: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pass a stream on, and fail unless it names each expected tensor once. vLLM would only warn."""
    waiting = set(expected)
    for name, tensor in weights:
        if name not in waiting:
            raise RunFailed(f"The weight sync sent {name}, which the engine does not expect or already has.")
        waiting.remove(name)
        yield name, tensor
    if waiting:
        raise RunFailed(f"The weight sync left out {len(waiting)} tensors, such as {min(waiting)}.")


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)


def checksum(rows: Tensor, first_row: int = 0) -> Tensor:
    """The sum of each row's bits, weighted by the row's number. Those of a tensor's shards add up to its own."""
    bits = as_bits(rows if rows.ndim > 1 else rows[:, None])
    numbers = torch.arange(first_row + 1, first_row + 1 + len(rows), device=rows.device)
    return (bits.sum(1, dtype=bits.dtype) * numbers).sum()


def checksummed(weights: WeightStream, checksums: Checksums) -> Iterator[tuple[str, Tensor]]:
    """Pass a stream on, and leave in `checksums` those of what was taken from it."""
    checksums.clear()
    for name, tensor in weights:
        checksums[name] = checksum(tensor)
        yield name, tensor


def buckets(weights: WeightStream, limit: int) -> Iterator[Bucket]:
    """Runs of tensors of one dtype. Only a single tensor can exceed `limit` bytes."""
    bucket: Bucket = []
    size = 0
    for name, tensor in weights:
        if bucket and (size + tensor.nbytes > limit or tensor.dtype != bucket[0][1].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    if bucket:
        yield bucket
