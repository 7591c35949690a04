"""Custom trainers that implement `LogitsTrainer`."""

import torch

from examples.plain_trainer import PlainTrainer


class WithLogits(PlainTrainer):
    def map_logits(self, samples, function):
        """Pass one sample at a time, with rows of logits before and after those that predict its completion."""
        parts = []
        for sample in samples:
            targets = torch.tensor(sample.completion.token_ids)
            logits = self.model(torch.tensor([sample.prompt_ids + sample.completion.token_ids])).logits[0]
            parts.append(function(logits, len(sample.prompt_ids) - 1 + torch.arange(len(targets)), targets))
        return torch.cat(parts)


class WithWrongLogits(WithLogits):
    def map_logits(self, samples, function):
        return super().map_logits(samples, lambda logits, *rest: function(2 * logits, *rest))


class WithTooFewLogits(WithLogits):
    def map_logits(self, samples, function):
        return super().map_logits(samples, function)[1:]
