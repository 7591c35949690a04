"""The yardstick: an unmodified Transformers model on the CPU in fp32, one sample at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from reasoning_grpo.config import Config
from reasoning_grpo.records import Completion, Group


class PlainModel:
    def __init__(self, folder: Path, config: Config) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self._config = config

    def logprobs(self, prompt: list[int], completion: Completion) -> Tensor:
        answer = completion.token_ids
        logits = self._model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return (logits / self._config.rollout.temperature).log_softmax(-1)[range(len(answer)), answer]

    @torch.no_grad()
    def gap(self, answers: Sequence[tuple[list[int], Completion]]) -> float:
        """The mean distance of the engine's log-probs from these, in nats a token."""
        gaps = [self.logprobs(prompt, answer) - torch.tensor(answer.logprobs) for prompt, answer in answers]
        return torch.cat(gaps).abs().mean().item()

    def gradient(self, groups: Sequence[Group]) -> dict[str, Tensor]:
        """At the starting model, where the clip and the KL term add nothing. Importance weights are at their cap."""
        terms = [
            -advantage * self.logprobs(group.prompt_ids, group.candidates[index].completion)
            for group in groups
            for index, advantage in zip(group.chosen, group.advantages, strict=True)
        ]
        (torch.cat(terms).mean() * (self._config.loss.importance_cap or 1)).backward()
        return {name: parameter.grad for name, parameter in self._model.named_parameters()}
