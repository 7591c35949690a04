"""Trainers for doctor to check, most of them with `sharded_weights`."""

from dataclasses import replace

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


class TurnByTurn(PlainTrainer):
    """It takes the lengths from the samples, so each turn counts as a completion."""

    supported_keys = PlainTrainer.supported_keys

    def forward_backward(self, micro_batches, loss_tokens):
        return super().forward_backward([replace(batch, episode_lengths=None) for batch in micro_batches], loss_tokens)


class FaultyFsdp(FsdpTrainer):
    """Its gradient is 1% too small, and it loads no checkpoint."""

    def forward_backward(self, micro_batches, loss_tokens):
        return super().forward_backward(micro_batches, 1.01 * loss_tokens)

    def load(self, folder):
        pass
