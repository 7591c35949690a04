"""The yardstick: the plain mathematics on an unmodified Transformers model, on the CPU and in fp32."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from reasoning_grpo.algorithm import plain
from reasoning_grpo.config import Config
from reasoning_grpo.models.weights import checkpoint_tensors, checkpoint_views, stored_name
from reasoning_grpo.records import Completion, Group, Sample

Weights = dict[str, Tensor]


class PlainModel:
    def __init__(self, folder: Path, config: Config) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self._config = config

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

    def gap(self, answers: Sequence[tuple[list[int], Completion]], temperature: float | None = None) -> float:
        """The mean distance of an engine's log-probs from these, in nats a token."""
        theirs = torch.tensor([value for _, answer in answers for value in answer.logprobs])
        ours = self.score([Sample(prompt, answer) for prompt, answer in answers], temperature)
        return (ours - theirs).abs().mean().item() if ours.shape == theirs.shape else torch.inf

    def gradient(
        self, samples: Sequence[Sample], old: Tensor | None = None, reference: Tensor | None = None
    ) -> Weights:
        """That of these samples' mean token loss. It also stays in the model's parameters."""
        self.model.zero_grad()
        now = plain.logprobs(self.model, samples, self._config.rollout.temperature)
        engine = torch.tensor([value for one in samples for value in one.completion.logprobs])
        advantages = torch.tensor([one.advantage for one in samples for _ in one.completion.token_ids])
        old = now.detach() if old is None else old
        plain.token_losses(now, old, engine, reference, advantages, self._config.loss).mean().backward()
        stacked = {stored_name(name, self.model): one.grad for name, one in self.model.named_parameters()}
        return {name: view for key, tensor in stacked.items() for name, view in checkpoint_views(key, tensor)}


def chosen_samples(groups: Sequence[Group]) -> list[Sample]:
    return [
        Sample(group.prompt_ids, group.candidates[index].completion, advantage, in_loss=True)
        for group in groups
        for index, advantage in zip(group.chosen, group.advantages, strict=True)
    ]
