"""A custom objective: SAPO's smooth gate in the place of the clip (Gao et al. 2025, arXiv:2511.20347).

PYTHONPATH=. ./run_and_time.sh puzzle division=open loss.objective=examples.soft_gate:objective
"""

import torch
from torch import Tensor

from reasoning_grpo.config.schema import LossConfig


def objective(
    logprobs: Tensor, old_logprobs: Tensor, engine_logprobs: Tensor, advantages: Tensor, settings: LossConfig
) -> Tensor:
    """Return the loss per token of one completion. Every tensor is (tokens,)."""
    ratio = torch.exp(logprobs - old_logprobs)
    temperature = torch.where(advantages > 0, 1.0, 1.05)  # the gate closes sooner on a negative advantage
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * advantages
