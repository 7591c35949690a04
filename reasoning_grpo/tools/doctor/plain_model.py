"""What `doctor` compares with: the plain mathematics on an unmodified Transformers model, on the CPU and in fp32."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from reasoning_grpo.algorithm import plain
from reasoning_grpo.config import Config
from reasoning_grpo.models.weights import checkpoint_tensors, checkpoint_views, is_router, stored_name
from reasoning_grpo.records import Completion, Group, Sample, turns_of

Weights = dict[str, Tensor]


class PlainModel:
    def __init__(self, folder: Path, config: Config) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self._config = config
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(not (config.optimizer.freeze_routers and is_router(name)))

    def weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in checkpoint_tensors(self.model).items()}

    def load(self, weights: Weights) -> None:
        for name, tensor in checkpoint_tensors(self.model).items():
            tensor.copy_(weights[name])

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], temperature: float | None = None) -> Tensor:
        return plain.logprobs(self.model, samples, temperature or self._config.rollout.temperature)

    @torch.no_grad()
    def next_logits(self, prompt: list[int]) -> Tensor:
        return self.model(torch.tensor([prompt])).logits[0, -1]

    def mismatch(self, generated: Sequence[tuple[list[int], Completion]], temperature: float | None = None) -> float:
        """Return the mean |engine − plain| log-prob over (prompt, completion) pairs, in nats per token."""
        engine = torch.tensor([value for _, completion in generated for value in completion.logprobs])
        expected = self.score([Sample(prompt, completion) for prompt, completion in generated], temperature)
        return (expected - engine).abs().mean().item() if expected.shape == engine.shape else torch.inf

    def gradient(
        self,
        samples: Sequence[Sample],
        old: Tensor | None = None,
        reference: Tensor | None = None,
        engine: Tensor | None = None,
    ) -> Weights:
        """Return the gradient of the samples' loss, and also leave it in the model's parameters."""
        self.model.zero_grad()
        lengths, samples = [sample.sampled_tokens for sample in samples], turns_of(samples)
        now = plain.logprobs(self.model, samples, self._config.rollout.temperature)
        if engine is None:
            engine = torch.tensor([value for sample in samples for value in sample.completion.logprobs])
        advantages = torch.tensor([sample.advantage for sample in samples for _ in sample.completion.token_ids])
        old = now.detach() if old is None else old
        losses = plain.token_losses(now, old, engine, reference, advantages, self._config.loss, lengths)
        plain.aggregate(losses, lengths, self._config, sum(lengths), len(lengths)).backward()
        stacked = {
            stored_name(name, self.model): weight.grad if weight.requires_grad else torch.zeros_like(weight)
            for name, weight in self.model.named_parameters()
        }
        return {name: view for key, tensor in stacked.items() for name, view in checkpoint_views(key, tensor)}


def selected_samples(groups: Sequence[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.selected]
