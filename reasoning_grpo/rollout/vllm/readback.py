"""Read the weights back from vLLM's own model after a reload, which only warns of a tensor that it did not load.

A sample of each tensor is kept as the stream passes, and then compared with what the model holds.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.weights import WeightStream, as_bits
from reasoning_grpo.rollout.vllm.expert_loading import STACKED, ExpertLayer, expert_layers

# In bfloat16 a small update changes about one value in a hundred, so a sample needs thousands.
SAMPLE_VALUES = 4096
# What vLLM makes of several matrices, with those in their order.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
Shapes = dict[str, torch.Size]


class Readback:
    def __init__(self, model: Any, shapes: Shapes, layout: EngineLayout, rank: int) -> None:
        """`shapes` are those of the tensors that this rank is sent, by their checkpoint names."""
        self._shapes, self._layout, self._rank = shapes, layout, rank % layout.ranks
        self._chance = random.Random(0)
        self._readers = list(self._make_readers(model))
        self._readers_of: dict[str, list[_Columns | _ExpertSums]] = {name: [] for name in shapes}
        for reader in self._readers:
            for name in reader.parts:
                self._readers_of[name].append(reader)

    @property
    def unread(self) -> list[str]:
        """The tensors that vLLM holds quantized, or in a place that is not known here."""
        return [name for name, readers in self._readers_of.items() if not readers]

    def sampled(self, weights: WeightStream) -> Iterator[tuple[str, Tensor]]:
        """Pass a stream on, and keep a new sample of it."""
        place = self._chance.random()
        for name, tensor in weights:
            for reader in self._readers_of[name]:
                reader.keep(name, tensor, place)
            yield name, tensor

    def require_loaded(self) -> None:
        with torch.inference_mode():
            names, agreements = zip(*(pair for reader in self._readers for pair in reader.compare()), strict=True)
        agreeing = torch.stack(agreements).tolist()  # with one wait for the device
        if wrong := sorted({name for name, agrees in zip(names, agreeing, strict=True) if not agrees}):
            raise RunFailed(
                f"The weight sync failed: after its reload, vLLM holds other values than it was sent for {len(wrong)} "
                f"tensors, such as {wrong[0]}. Check system.engine_options, and use the vLLM of requirements.txt."
            )

    def _make_readers(self, model: Any) -> Iterator["_Columns | _ExpertSums"]:
        for experts in expert_layers(model, self._layout, self._rank):
            if not _is_quantized(experts.module):
                yield from (self._expert_reader(experts, attribute) for attribute in STACKED)
        for path, layer in model.named_modules():
            if _is_quantized(layer):
                continue
            for attribute, _ in layer.named_parameters(recurse=False):
                parent, _, kind = path.rpartition(".")
                names = [f"{parent}.{part}.{attribute}" for part in FUSED.get(kind, [kind])]
                if path == "lm_head":
                    names = ["model.embed_tokens.weight" if model.config.tie_word_embeddings else "lm_head.weight"]
                if all(name in self._shapes for name in names):
                    yield self._dense_reader(names, layer, attribute)

    def _dense_reader(self, names: list[str], layer: Any, attribute: str) -> "_Columns":
        first = self._shapes[names[0]]
        if hasattr(layer, "shard_indices"):  # the vocabulary is padded before it is divided
            rows = [slice(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)]
        else:
            heights = getattr(layer, "output_partition_sizes", first[:1])
            rows = [self._own(self._shapes[name][0], height) for name, height in zip(names, heights, strict=True)]
        width = first[1:].numel()
        columns = self._own(width, getattr(layer, "input_size_per_partition", width) if first[1:] else 1)
        return _Columns(layer, attribute, dict(zip(names, rows, strict=True)), columns)

    def _expert_reader(self, layer: ExpertLayer, attribute: str) -> "_ExpertSums":
        experts = layer.names(attribute)
        inner_dimension = 1 if attribute == "w2_weight" else 0
        size = self._shapes[experts[0][0]][inner_dimension]
        inner = self._own(size, size if self._layout.expert_parallel else size // self._layout.ranks)
        return _ExpertSums(layer.module, attribute, experts, (slice(None), inner) if inner_dimension else (inner,))

    def _own(self, whole: int, size: int) -> slice:
        """Return this rank's part of a dimension. If there are fewer parts than ranks, neighbours hold the same."""
        start = size * (self._rank * (whole // size) // self._layout.ranks)
        return slice(start, start + size)


class _Columns:
    """A few neighbouring columns of a dense tensor, through all of this rank's rows. A vector is one column."""

    def __init__(self, layer: Any, attribute: str, parts: dict[str, slice], columns: slice) -> None:
        """`parts` and `columns` say what this rank holds of each tensor that it is sent."""
        self._layer, self._attribute, self.parts, self._own_columns = layer, attribute, parts, columns
        self._heights = [rows.stop - rows.start for rows in parts.values()]
        self._width = columns.stop - columns.start
        self._count = min(self._width, -(-SAMPLE_VALUES // max(sum(self._heights), 1)))
        self._columns, self._kept = slice(0), dict[str, Tensor]()

    def keep(self, name: str, tensor: Tensor, place: float) -> None:
        start = int(place * (self._width - self._count + 1))
        self._columns = slice(start, start + self._count)
        self._kept[name] = _as_matrix(tensor)[self.parts[name], self._own_columns][:, self._columns].clone()

    def compare(self) -> Iterator[tuple[str, Tensor]]:
        held = self._read()[: sum(self._heights)]
        for name, part in zip(self.parts, held.split(self._heights), strict=True):
            # The tolerance is for kernels that flush the very smallest numbers to 0.
            yield name, ((part - self._kept.pop(name).to(part)).abs() < 1e-30).all()

    def _read(self) -> Tensor:
        held = getattr(self._layer, self._attribute)
        kernel: Callable[..., Tensor] | None = getattr(self._layer, "cpu_linear", None)
        if kernel is None or self._attribute != "weight" or type(self._layer) is VocabParallelEmbedding:
            return _as_matrix(held)[:, self._columns]
        # A CPU's kernel keeps a packed copy of its own. Its product with a unit vector is exactly one column.
        units = held.new_zeros(self._count, self._width)
        units[:, self._columns].fill_diagonal_(1)
        return kernel(units, held, None).T


class _ExpertSums:
    """Kernels reorder and pad an expert's values. The sum of their bits stays the same."""

    def __init__(self, layer: Any, attribute: str, experts: list[list[str]], own: tuple[slice, ...]) -> None:
        self._layer, self._attribute, self._experts = layer, attribute, experts
        self.parts = {name: own for names in experts for name in names}
        self._dtype, self._kept = getattr(layer, attribute).dtype, dict[str, Tensor]()

    def keep(self, name: str, tensor: Tensor, place: float) -> None:
        bits = as_bits(tensor[self.parts[name]].to(self._dtype))
        self._kept[name] = bits.sum(dtype=bits.dtype)

    def compare(self) -> Iterator[tuple[str, Tensor]]:
        bits = as_bits(getattr(self._layer, self._attribute))
        held = bits.sum(tuple(range(1, bits.ndim)), dtype=bits.dtype)[: len(self._experts)]
        sent = torch.stack([self._kept.pop(name) for name in self.parts]).view(len(held), -1).sum(1, dtype=bits.dtype)
        yield from zip(map(" or ".join, self._experts), held == sent.to(held.device), strict=True)


def _is_quantized(layer: Any) -> bool:
    """Nothing in such a layer can be read back, since a kernel may reorder its bias too, as Marlin does."""
    return any(not held.is_floating_point() or held.itemsize == 1 for held in layer.parameters(recurse=False))


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim > 1 else tensor[:, None]
