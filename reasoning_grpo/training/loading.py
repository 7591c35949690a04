"""Filling a rank's shards with the starting weights, without reading the rest."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor

from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fp8_block, has_random_weights, weight_files
from reasoning_grpo.models.weights import checkpoint_views, holds_experts, stored_tensors
from reasoning_grpo.seeds import derive_seed


class OwnRows(NamedTuple):
    """This rank's rows of one of a checkpoint's tensors."""

    name: str
    view: Tensor
    rows: slice
    all_rows: int


def load_shards(model: Any, folder: Path) -> None:
    if has_random_weights(folder):
        for own in _own_rows(model):
            _draw(own, model.config.initializer_range)
        return
    block = fp8_block(folder)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict
        for name, view, rows, _ in _own_rows(model):
            if name not in file_of:
                raise BadInput(f"model.name: the weights in {folder} lack {name}. Download them again.")
            if view.numel():
                view.copy_(file_of[name].get_slice(name)[rows])
                if block and (scale := f"{name}_scale_inv") in file_of:
                    _apply_scales(view, file_of[scale].get_tensor(scale), block, rows.start)


def _own_rows(model: Any) -> Iterator[OwnRows]:
    for name, tensor in stored_tensors(model).items():
        shard, first = local_rows(tensor)
        for stored_name, view in checkpoint_views(name, shard, first):
            start, count = (0, len(view)) if holds_experts(name) else (first, len(tensor))
            yield OwnRows(stored_name, view, slice(start, start + len(view)), count)


def _draw(own: OwnRows, deviation: float) -> None:
    """The whole tensor is drawn, so that the weights do not depend on the sharding."""
    if own.view.ndim == 1:
        own.view.fill_(0 if own.name.endswith("bias") else 1)
    else:
        generator = torch.Generator(own.view.device).manual_seed(derive_seed("weights", own.name))
        drawn = own.view.new_empty(own.all_rows, own.view.shape[1]).normal_(0, deviation, generator=generator)
        own.view.copy_(drawn[own.rows])


def _apply_scales(rows: Tensor, scales: Tensor, block: list[int], first_row: int) -> None:
    row_blocks = torch.arange(first_row, first_row + len(rows)) // block[0]
    rows *= scales[row_blocks][:, torch.arange(rows.shape[1]) // block[1]].to(rows.device)


def local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    if not isinstance(tensor, DTensor):
        return tensor, 0
    return tensor.to_local(), rows_in_a_shard(tensor) * tensor.device_mesh.get_local_rank("shard")


def rows_in_a_shard(tensor: DTensor) -> int:
    return -(-len(tensor) // tensor.device_mesh.size(-1))
