"""The trainer that the benchmark ships."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from reasoning_grpo.distributed.shards import gathered_weights, local
from reasoning_grpo.errors import first_line
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import WeightStream, holds_experts
from reasoning_grpo.records import Sample
from reasoning_grpo.training.fsdp.experts import ExpertLoad
from reasoning_grpo.training.fsdp.packing import pack_samples
from reasoning_grpo.training.fsdp.policy import load_policy
from reasoning_grpo.training.protocol import (
    VARIANT_KEYS,
    Gradient,
    LogitsFunction,
    MicroBatch,
    TrainerSetup,
    loss_metrics,
)


class FsdpTrainer:
    """Implements `Trainer`, `ShardedTrainer` and `LogitsTrainer`."""

    supported_keys = VARIANT_KEYS

    def __init__(self, setup: TrainerSetup) -> None:
        layout = setup.layout
        self._config, self._device, self._layout = setup.config, setup.device, layout
        # One rank in fp32 has nothing to shard or cast, and FSDP's copies would take a third of its time.
        needs_fsdp = len(layout.trainers) > 1 or setup.dtype != torch.float32
        meshes = layout.meshes(setup.device.type) if needs_fsdp else None
        self.policy = load_policy(setup, meshes)
        self.reference = load_policy(setup, meshes, frozen=True) if setup.config.loss.kl_weight else None
        experts = model_shape(setup.model_folder).experts
        self._load = ExpertLoad(self.policy.expert_layers(), experts, setup.device) if experts else None
        self._norm = torch.zeros(())
        adamw, named = setup.config.optimizer, list(self.policy.model.named_parameters())
        self.optimizer = torch.optim.AdamW(
            # The fused kernel takes tensors of one mesh at a time.
            [{"params": [tensor for name, tensor in named if holds_experts(name) == kind]} for kind in (False, True)],
            betas=(adamw.beta1, adamw.beta2),
            eps=adamw.epsilon,
            weight_decay=adamw.weight_decay,
            fused=True,
        )

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], reference: bool = False) -> Tensor:
        model = self.reference if reference else self.policy
        assert model is not None
        return model(pack_samples(samples))

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss_tokens: int) -> Gradient:
        if self._load:
            self._load.forget()
        scored, sums = [], []
        for number, batch in enumerate(micro_batches, 1):
            self.policy.expect_more(number < len(micro_batches))
            logprobs = self.policy(pack_samples(batch.samples))
            loss, batch_sums = batch.loss(logprobs, self._config.loss, loss_tokens)
            loss.backward()
            sums.append(batch_sums)
            scored.append(logprobs.detach())
        # torch's own clipping cannot take tensors of two meshes.
        square = torch.nn.utils.get_total_norm(self._gradient_shards()).square() / self._layout.replicas
        dist.all_reduce(square)
        self._norm = square.sqrt()
        metrics = loss_metrics(sums, self._config.loss, loss_tokens)
        if self._load:
            metrics["expert_imbalance"] = self._load.imbalance()
        return Gradient(self._norm.item(), scored, metrics)

    def optimizer_step(self, learning_rate: float) -> None:
        scale = (self._config.optimizer.clip_norm / (self._norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(self._gradient_shards(), scale)
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = learning_rate
        self.optimizer.step()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def weights(self) -> WeightStream:
        for name, tensor in self.policy.stored().items():
            yield from gathered_weights(name, tensor, self._layout, self._config.system.sync_bucket_mib * 2**20)

    def sharded_weights(self) -> dict[str, Tensor]:
        return self.policy.stored()

    @torch.no_grad()
    def map_logits(self, samples: Sequence[Sample], function: LogitsFunction) -> Tensor:
        return self.policy.map_logits(pack_samples(samples), function)

    def save(self, folder: Path) -> list[Path]:
        with _first_failure():
            dcp.save(self.state(), checkpoint_id=folder)
        files = list(folder.glob(f"__{dist.get_rank()}_*"))
        return [*files, folder / ".metadata"] if dist.get_rank() == 0 else files

    def load(self, folder: Path) -> None:
        dcp.FileSystemReader(folder).read_metadata()  # `load` would print a traceback first
        with _first_failure():
            dcp.load(self.state(), checkpoint_id=folder)

    def state(self) -> dict[str, Tensor]:
        """Return the live weights and Adam's state, named and shaped alike in any layout, for loading in place too."""
        state = {f"weights.{name}": tensor for name, tensor in self.policy.stored().items()}
        for name, parameter in self.policy.model.named_parameters():
            adam = self.optimizer.state[parameter]
            if not adam:  # as AdamW would make it; torch's own helper takes a step, which shifts its bias correction
                adam["step"] = torch.zeros((), device=self._device)
                adam["exp_avg"], adam["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            state |= {
                f"adam.{name}.{part}": self.policy.as_stored(name, tensor) if tensor.ndim else tensor
                for part, tensor in adam.items()
            }
        return state

    def _gradient_shards(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.policy.model.parameters() if parameter.requires_grad]


@contextmanager
def _first_failure() -> Iterator[None]:
    """Raise one rank's failure alone. torch's error holds every rank's traceback, and is no Exception."""
    try:
        yield
    except dcp.CheckpointException as error:
        failure, _ = next(iter(error.failures.values()))
        raise OSError(first_line(failure.__context__ or failure)) from error
