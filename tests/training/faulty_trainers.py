"""Trainers that a test plugs in with system.trainer=module:Class."""

from dataclasses import replace

import torch

from examples.plain_trainer import PlainTrainer
from reasoning_grpo.config import changed
from reasoning_grpo.models.weights import holds_experts, stored_tensors


class AveragingMicroBatches(PlainTrainer):
    def forward_backward(self, micro_batches, loss_tokens):
        """Each gets an equal share of the loss, however many tokens it has."""
        share = loss_tokens / len(micro_batches)
        scaled = [replace(one, advantages=one.advantages * share / len(one.in_loss)) for one in micro_batches]
        return super().forward_backward(scaled, loss_tokens)


class NotClipping(PlainTrainer):
    def optimizer_step(self, learning_rate):
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()


class LateWeights(PlainTrainer):
    before = None

    def optimizer_step(self, learning_rate):
        self.before = [(name, tensor.clone()) for name, tensor in super().weights()]
        super().optimizer_step(learning_rate)

    def weights(self):
        return self.before or super().weights()


class Cold(PlainTrainer):
    def __init__(self, setup):
        super().__init__(replace(setup, config=changed(setup.config, {"rollout.temperature": 1})))


class IgnoringOldLogprobs(PlainTrainer):
    def forward_backward(self, micro_batches, loss_tokens):
        return super().forward_backward([replace(one, old_logprobs=None) for one in micro_batches], loss_tokens)


class IgnoringTheObjective(PlainTrainer):
    def __init__(self, setup):
        super().__init__(replace(setup, config=changed(setup.config, {"loss.objective": "clip"})))


class NotingOptions(PlainTrainer):
    """This one is sound."""

    seen = None

    def __init__(self, setup):
        NotingOptions.seen = setup.config.system.trainer_options
        super().__init__(setup)


class WithoutDecay(PlainTrainer):
    def __init__(self, setup):
        super().__init__(replace(setup, config=changed(setup.config, {"optimizer.weight_decay": 0})))


class LosingAdam(PlainTrainer):
    def load(self, folder):
        self.model.load_state_dict(torch.load(folder / "state.pt")["model"])


class Unordered(PlainTrainer):
    """This one is sound."""

    parallelism = {"tensor_parallelism": 4}  # noqa: RUF012

    def weights(self):
        return reversed(list(super().weights()))


class Sharded(PlainTrainer):
    """This one is sound too. It holds every weight, but offers only its own rows of each."""

    def sharded_weights(self):
        shards, layout, rank = {}, self.setup.layout, torch.distributed.get_rank()
        for name, tensor in stored_tensors(self.model).items():
            if holds_experts(name):
                experts, rows = layout.local_expert_rows(rank, *tensor.shape[:2])
                shards[name] = tensor[experts][:, rows]
            else:
                shards[name] = tensor[layout.local_rows(rank, len(tensor))]
        return shards

    def weights(self):
        raise AssertionError("the sync must not ask for whole tensors")


class ShardedWithAGap(Sharded):
    def sharded_weights(self):
        return {name: shard[1:] for name, shard in super().sharded_weights().items()}


class OwnLoss(PlainTrainer):
    def forward_backward(self, micro_batches, loss_tokens):
        return replace(super().forward_backward(micro_batches, loss_tokens), metrics={"loss": 7.5})


class WithoutMetrics(PlainTrainer):
    def forward_backward(self, micro_batches, loss_tokens):
        return replace(super().forward_backward(micro_batches, loss_tokens), metrics={})


class Unsaved(PlainTrainer):
    save = load = None


class Padded(PlainTrainer):
    def score(self, samples, reference=False):
        return super().score(samples, reference)[None]


class Untyped(PlainTrainer):
    def forward_backward(self, micro_batches, loss_tokens):
        return super().forward_backward(micro_batches, loss_tokens).norm


class Transposed(PlainTrainer):
    def weights(self):
        return ((name, one.T if "down_proj" in name else one) for name, one in super().weights())


class Incomplete(PlainTrainer):
    def weights(self):
        return list(super().weights())[:-1]
