"""What the benchmark needs from a generation engine."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput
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


class Engine(Protocol):
    """Starts with the weights in the model's folder."""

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


def vllm_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


def start_engine(setup: EngineSetup) -> Engine:
    choice = setup.system.engine
    if choice != "transformers" and vllm_installed():
        from reasoning_grpo.rollout import vllm_engine

        if vllm_engine.supports(setup.device):
            return vllm_engine.VllmEngine(setup)
    if choice == "vllm":
        raise BadInput(
            f"system.engine=vllm, but no vLLM that is installed runs on this {setup.device.type} device. "
            "Install a build for it, or set system.engine=transformers."
        )
    from reasoning_grpo.rollout.transformers_engine import TransformersEngine

    return TransformersEngine(setup)
