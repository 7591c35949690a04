"""Filling a rank's shards with the starting weights, without reading the rest."""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.shards import OwnRows, own_rows
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fp8_block, has_random_weights, model_settings, weight_files
from reasoning_grpo.seeds import derive_seed


def load_shards(tensors: dict[str, Tensor], folder: Path, layout: Layout, trainer: int) -> None:
    parts = (own for name, tensor in tensors.items() for own in own_rows(name, tensor, layout, trainer))
    if has_random_weights(folder):
        deviation = model_settings(folder)["initializer_range"]
        for own in parts:
            _draw(own, deviation)
        return
    block = fp8_block(folder)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict
        for name, view, first_row, _ in parts:
            if name not in file_of:
                raise BadInput(f"model.name: the weights in {folder} lack {name}. Download them again.")
            if view.numel():
                view.copy_(file_of[name].get_slice(name)[first_row : first_row + len(view)])
                if block and (scale := f"{name}_scale_inv") in file_of:
                    _apply_scales(view, file_of[scale].get_tensor(scale), block, first_row)


def _draw(own: OwnRows, deviation: float) -> None:
    """The whole matrix is drawn, so that the weights do not depend on the sharding."""
    if own.view.ndim == 1:
        own.view.fill_(0 if own.name.endswith("bias") else 1)
    else:
        generator = torch.Generator(own.view.device).manual_seed(derive_seed("weights", own.name))
        drawn = own.view.new_empty(own.all_rows, own.view.shape[1]).normal_(0, deviation, generator=generator)
        own.view.copy_(drawn[own.first_row : own.first_row + len(own.view)])


def _apply_scales(rows: Tensor, scales: Tensor, block: list[int], first_row: int) -> None:
    row_blocks = torch.arange(first_row, first_row + len(rows)) // block[0]
    rows *= scales[row_blocks][:, torch.arange(rows.shape[1]) // block[1]].to(rows.device)
