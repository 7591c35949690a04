"""What the benchmark needs from a generation engine."""

import importlib.util
import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from reasoning_grpo import activity
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import has_weights, is_quantised
from reasoning_grpo.models.weights import WeightStream
from reasoning_grpo.records import Completion, Request


@dataclass(frozen=True)
class EngineSetup:
    model_folder: Path
    device: torch.device
    dtype: torch.dtype
    stop_ids: list[int]
    max_length: int
    system: SystemConfig
    layout: EngineLayout = EngineLayout()  # noqa: RUF009 - it is frozen
    for_training: bool = False
    # An engine that waits long for other threads or machines calls this now and then, or it is taken to hang.
    still_working: Callable[[], None] = activity.still_working

    @property
    def starts_blank(self) -> bool:
        """The trainer's weights come first, and the folder has none, or quantised ones that could not be replaced."""
        folder = self.model_folder
        return self.for_training and (is_quantised(folder) or not has_weights(folder))


class Engine(Protocol):
    """Starts with the weights in the model's folder, unless `starts_blank`.

    It may also have these attributes:
    - `precisions`, such as {"attn": "fp8"}, for the parts that it computes below `EngineSetup.dtype`;
    - `takes_own_experts = True`, to be sent only those of `EngineSetup.layout.own_experts`;
    - `checksums`, a dict that it fills through `models.weights.checksummed` where it loads the weights. Without it,
      the sync verifies what the engine took from the stream;
    - `released_bytes`, the memory that its last `sleep` gave up and that torch still counts as allocated;
    - `shared_connections()`, a context in which its rank connects to trainers that lack the engine's NCCL settings.
    """

    name: str

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request, in order, sampled from the whole vocabulary.

        Log-probs are those of softmax(logits / temperature); at temperature 0 they are unused.
        """

    def load_weights(self, weights: WeightStream) -> None:
        """Take every weight from the stream, and forget all that was computed from the old ones."""

    def sleep(self) -> None:
        """Free the device for training. The engine need not work until the next `load_weights`."""

    def close(self) -> None:
        """The job is over. The engine may take the process groups down with it."""


def start_engine(setup: EngineSetup) -> Engine:
    choice = setup.system.engine
    _separate_compile_cache(setup.device)
    if setup.system.engine_batch_invariant and setup.device.type != "cpu":
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    if setup.system.has_custom_engine:
        return _own_engine(choice)(setup)
    if choice != "transformers" and importlib.util.find_spec("vllm"):
        from reasoning_grpo.rollout.vllm import engine as vllm_engine

        if vllm_engine.supports(setup.device):
            return vllm_engine.VllmEngine(setup)
    if choice == "vllm" or setup.layout.ranks > 1:
        raise BadInput(
            f"The system keys ask for vLLM, but no vLLM that is installed runs on this {setup.device.type} device. "
            "Install a build for it, or set system.engine=transformers and system.engine_tensor_parallel=1."
        )
    from reasoning_grpo.rollout.transformers.engine import TransformersEngine

    return TransformersEngine(setup)


def _separate_compile_cache(device: torch.device) -> None:
    """vLLM files compiled code by RANK, which does not tell the device: each role counts from 0."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root, name = Path(os.environ.get("VLLM_CACHE_ROOT") or cache / "vllm"), f"{device.type}-{device.index or 0}"
    os.environ["VLLM_CACHE_ROOT"] = str(root if root.name == name else root / name)


def _own_engine(name: str) -> Callable[[EngineSetup], Engine]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise BadInput(f"system.engine: cannot import {name} ({error}). Put its module on PYTHONPATH.") from error
