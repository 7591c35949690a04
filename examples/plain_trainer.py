"""A whole trainer, to start a port from: a Transformers model, padded batches and plain data parallelism.

./run_and_time.sh tiny system.trainer=examples.plain_trainer:PlainTrainer
reasoning-grpo doctor tiny system.trainer=examples.plain_trainer:PlainTrainer

reasoning_grpo/training/protocol.py says what each method must do, and reasoning_grpo/algorithm/plain.py holds the
functions of the mathematics.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reasoning_grpo.algorithm import plain
from reasoning_grpo.models.weights import Rows, WeightStream, blank_model, checkpoint_tensors, is_router
from reasoning_grpo.records import Sample
from reasoning_grpo.training.protocol import VARIANT_KEYS, Gradient, MicroBatch, TrainerSetup


class PlainTrainer:
    supported_keys = VARIANT_KEYS  # list only those that you implement

    def __init__(self, setup: TrainerSetup) -> None:
        self.setup, self.config = setup, setup.config
        self.model = self.starting_model()
        self.reference = self.starting_model() if self.config.loss.kl_weight else None
        adamw = self.config.optimizer
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not (adamw.freeze_routers and is_router(name)))
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.trained,
            betas=(adamw.beta1, adamw.beta2),
            eps=adamw.epsilon,
            weight_decay=adamw.weight_decay,
        )

    def starting_model(self) -> Any:
        """Every rank has a whole copy in fp32. `eval` switches dropout off, as the engine has none."""
        model = blank_model(self.setup.model_folder, torch.float32).to(self.setup.device).eval()
        self.setup.read_starting_weights(Rows(name, tensor) for name, tensor in checkpoint_tensors(model).items())
        return model

    def logprobs(self, model: Any, samples: Sequence[Sample]) -> Tensor:
        with torch.autocast(self.setup.device.type, torch.bfloat16, enabled=self.setup.dtype == torch.bfloat16):
            return plain.logprobs(model, samples, self.config.rollout.temperature)

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], reference: bool = False) -> Tensor:
        return self.logprobs(self.reference if reference else self.model, samples)

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        scored, loss = [], torch.zeros((), device=self.setup.device)
        for batch in micro_batches:
            logprobs = self.logprobs(self.model, batch.samples)
            old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
            inputs = logprobs, old, batch.engine_logprobs, batch.reference_logprobs, batch.advantages
            losses = plain.token_losses(*inputs, self.config.loss, batch.lengths).where(batch.in_loss, 0)
            # The whole update's counts, so that it does not matter how the samples were divided.
            share = plain.aggregate(losses, batch.lengths, self.config, loss_tokens, batch.loss_samples)
            share.backward()
            loss += share.detach()
            scored.append(logprobs.detach())

        for parameter in self.trained:
            if parameter.grad is None:  # no token of this rank reached it
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)  # a sum, and not a mean
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in self.trained])
        dist.all_reduce(loss)
        return Gradient(norm.item(), scored, metrics={"loss": loss.item()})

    def optimizer_step(self, learning_rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip_norm)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def weights(self) -> WeightStream:
        return checkpoint_tensors(self.model).items()

    def save(self, folder: Path) -> list[Path]:
        if dist.get_rank() > 0:  # every rank holds the same
            return []
        torch.save({"model": self.model.state_dict(), "adam": self.optimizer.state_dict()}, folder / "state.pt")
        return [folder / "state.pt"]

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "state.pt", map_location="cpu")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["adam"])
