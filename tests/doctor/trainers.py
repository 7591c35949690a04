"""Trainers with `sharded_weights`, for doctor to check."""

from examples.plain_trainer import PlainTrainer
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from tests.training.faulty_trainers import Sharded


class SoundShards(Sharded):
    weights = PlainTrainer.weights


class ReversedShards(SoundShards):
    def sharded_weights(self):
        return {
            name: shard.flip(0) if "experts" in name else shard for name, shard in super().sharded_weights().items()
        }


class StaleShards(SoundShards):
    first = None

    def sharded_weights(self):
        self.first = self.first or {name: shard.clone() for name, shard in super().sharded_weights().items()}
        return self.first


class FaultyFsdp(FsdpTrainer):
    """Its gradient is 1% too small, and it loads no checkpoint."""

    def forward_backward(self, micro_batches, loss_tokens):
        return super().forward_backward(micro_batches, 1.01 * loss_tokens)

    def load(self, folder):
        pass
