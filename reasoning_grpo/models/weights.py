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
from reasoning_grpo.models.folders import RUNNING_SETTINGS, STORAGE_SETTINGS, model_settings

WeightStream = Iterable[tuple[str, Tensor]]
Checksums = dict[str, Tensor]
Bucket = list[tuple[str, Tensor]]
# An expert's matrices, by the name of the block that holds it.
_EXPERT_MATRICES = {family.experts.block: family.experts.matrices for family in FAMILIES.values() if family.experts}


class Rows(NamedTuple):
    """Some or all of the rows of one of a checkpoint's tensors."""

    name: str
    view: Tensor
    first_row: int = 0


def empty_model(folder: Path, **options: Any) -> Any:
    """Build the model on the meta device, where its tensors take no memory."""
    with init_empty_weights(include_buffers=True):  # or each tensor would be made on the host first
        model = blank_model(folder, torch.float32, **options)
    model.tie_weights()
    return model


def blank_model(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    """Build the model without loading its weights, and unquantised however they are stored."""
    model = AutoModelForCausalLM.from_config(plain_config(folder), dtype=dtype, **options)
    for buffer in model.buffers():  # from_pretrained keeps a router's bias in fp32, but from_config does not
        if buffer.is_floating_point():
            buffer.data = buffer.float()
    return model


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
    """Return the parameters and persistent buffers. A tied output projection is stored as the embedding."""
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    return {stored_name(name, model): tensor for name, tensor in tensors.items()}


def stored_name(name: str, model: Any) -> str:
    experts = family_of(model.config.model_type).experts
    return name.replace(".mlp.", f".{experts.block}.") if experts else name


def buffer_names(model: Any) -> set[str]:
    """Name the tensors that are not trained. They are never sharded, and keep their precision."""
    return {stored_name(name, model) for name, _ in model.named_buffers()}


def holds_experts(name: str) -> bool:
    return name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def is_router(name: str) -> bool:
    return name.endswith(".gate.weight")


def checkpoint_views(name: str, tensor: Tensor, first_expert: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield views under checkpoint names. Transformers stacks a layer's experts, and checkpoints keep them apart."""
    if not holds_experts(name):
        yield name, tensor
        return
    for expert, rows in enumerate(tensor, first_expert):
        matrices = expert_matrices(name, expert)
        yield from zip(matrices, rows.chunk(len(matrices)), strict=True)


def expert_matrices(name: str, expert: int) -> list[str]:
    """Return the checkpoint's names for one expert's part of a stacked tensor, from its first rows to its last."""
    layer, _, stacked = name.rpartition(".")
    gate, up, down = _EXPERT_MATRICES.get(layer.split(".")[-2], _EXPERT_MATRICES["mlp"])
    matrices = (gate, up) if stacked == "gate_up_proj" else (down,)
    return [f"{layer}.{expert}.{matrix}.weight" for matrix in matrices]


def checkpoint_tensors(model: Any, local_experts: Callable[[int], range] = range) -> dict[str, Tensor]:
    """Return the model's tensors under their checkpoint names.

    `local_experts` maps a layer's number of experts to the range of experts to include.
    """
    views: dict[str, Tensor] = {}
    for name, tensor in stored_tensors(model).items():
        if holds_experts(name):
            local = local_experts(len(tensor))
            views.update(checkpoint_views(name, tensor[local.start : local.stop], local.start))
        else:
            views[name] = tensor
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
    """Sum each row's bits, weighted by the row's number, so that the shards' checksums add up to the tensor's."""
    bits = as_bits(rows if rows.ndim > 1 else rows[:, None])
    numbers = torch.arange(first_row + 1, first_row + 1 + len(rows), device=rows.device)
    return (bits.sum(1, dtype=bits.dtype) * numbers).sum()


def checksummed(weights: WeightStream, checksums: Checksums) -> Iterator[tuple[str, Tensor]]:
    """Pass a stream on, and record in `checksums` the checksum of each tensor that is consumed."""
    checksums.clear()
    for name, tensor in weights:
        checksums[name] = checksum(tensor)
        yield name, tensor


def buckets(weights: WeightStream, limit: int) -> Iterator[Bucket]:
    """Group consecutive tensors of one dtype. Only a bucket with a single tensor can exceed `limit` bytes."""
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
