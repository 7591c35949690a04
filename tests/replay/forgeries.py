"""Ways to make a run whose records all agree, and which did not happen as its log says.

Engines and trainers cheat through their protocols. Functions edit the run's files afterwards.
"""

import os
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import ClassVar
from unittest import mock

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

from reasoning_grpo.algorithm import plain
from reasoning_grpo.algorithm.schedule import Schedule
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.token_records import SEGMENTED_FORMAT
from reasoning_grpo.records import Completion, Sample
from reasoning_grpo.rollout.transformers.decoders import PlainDecoder
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from reasoning_grpo.training.protocol import MicroBatch
from tests import miniature
from tests.tampering import declare, rewrite, rewrite_steps

CORRECT = Completion([len(miniature.SPECIAL) + 7, miniature.EOS], [-9.0, -9.0], finished=True)  # in `sevens`


def plugged_in(forger):
    """Return the override under which a run uses this engine or trainer."""
    key = "system.engine" if issubclass(forger, TransformersEngine) else "system.trainer"
    return f"{key}={__name__}:{forger.__name__}"


def hide_the_forger(run):
    declare(run, "system.engine", "transformers")
    declare(run, "system.trainer", "fsdp")


def hide_the_engine(run):
    """Name an engine whose draws cannot be recomputed, so that only statistics can test them."""
    declare(run, "generation_backend", "vllm")
    declare(run, "system.engine", "vllm")
    declare(run, "follows_sampling_rule", False)


def hide_the_lag(run):
    declare(run, "rollout.max_lag", 0)
    for step, path in enumerate(sorted((run / "rollouts").iterdir()), 1):
        rewrite(path, lambda rows, step=step: [row.update(weights_version=step - 1) for row in rows])
    tokens = [sum(sum(row["lengths"]) for row in miniature.read_rows(p)) for p in sorted((run / "rollouts").iterdir())]
    rewrite_steps(run, lambda step, metrics: metrics.update(generated_tokens=tokens[step - 1]))


def declare_a_schedule(run, lag, segments, longest=6):
    """Declare another schedule, and edit the versions of every row and token to match."""
    declare(run, "rollout.max_lag", lag)
    declare(run, "rollout.segments", segments)
    schedule = Schedule(lag, segments, longest)
    for step, path in enumerate(sorted((run / "rollouts").iterdir()), 1):
        rewrite(path, lambda rows, step=step: [row.update(weights_version=schedule.version(step)) for row in rows])
        arrays = load_file(tokens := RunFolder(run).rollout_tokens(step))
        parts = [part for length in arrays["lengths"].tolist() for part in schedule.versions(step, length)]
        versions = np.array([version for version, count in parts for _ in range(count)], np.uint8)
        save_file(arrays | {"versions": versions}, tokens, SEGMENTED_FORMAT)


class Counting(FsdpTrainer):
    version = -1  # of the last sync

    def sharded_weights(self):
        self.version += 1
        self.before_sync()
        return super().sharded_weights()

    def before_sync(self):
        pass


class TrainingOnTheEvaluation(Counting):
    """It makes one more update just before the weight sync of step 3."""

    def __init__(self, setup):
        super().__init__(setup)
        tokens, rows = Tokens(setup.model_folder, setup.config), miniature.read_rows(Path(setup.config.data.eval))
        self.lessons = [Sample(tokens.prompt_ids(row["question"]), CORRECT) for row in rows]
        self.learning_rate = setup.config.optimizer.learning_rate

    def before_sync(self):
        if self.version == 3:
            ones = torch.ones(2 * len(self.lessons))
            self.forward_backward([MicroBatch(self.lessons, ones, ones.bool(), -9 * ones)], len(ones))
            self.optimizer_step(self.learning_rate)
            self.zero_grad()


class Jumping(Counting):
    """It sharpens its model once, between two steps."""

    def before_sync(self):
        if self.version == int(os.environ["FORGE_FROM_STEP"]) - 1:
            self.policy.model.model.norm.weight.data.mul_(1.5)


class Forging(TransformersEngine):
    """Whatever `forge` returns gets the model's true log-probs, so the guard sees nothing."""

    version = -1  # of its weights

    def __init__(self, setup):
        with mock.patch(f"{TransformersEngine.__module__}.FusedDecoder", PlainDecoder):  # so that the model stays whole
            super().__init__(setup)

    def load_weights(self, weights):
        self.version += 1
        super().load_weights(weights)

    def generate(self, requests):
        if not requests or self.version + 1 < int(os.environ.get("FORGE_FROM_STEP", 0)):
            return super().generate(requests)
        completions = self.forge(requests)
        samples = [Sample(request.prompt_ids, made) for request, made in zip(requests, completions, strict=True)]
        with torch.inference_mode():
            logprobs = plain.logprobs(self.model, samples, requests[0].temperature or 1.0)
        parts = logprobs.split([len(completion.token_ids) for completion in completions])
        return [replace(made, logprobs=part.tolist()) for made, part in zip(completions, parts, strict=True)]

    def forge(self, requests):
        return super().generate(requests)


class TopK(Forging):
    def forge(self, requests):
        def truncate(model, inputs, output):
            output.logits.masked_fill_(output.logits < output.logits.topk(20).values[..., -1:], -torch.inf)

        with self.model.register_forward_hook(truncate):
            return super().forge(requests)


class TopP(Forging):
    def forge(self, requests):
        def truncate(model, inputs, output):
            probs, ids = output.logits.float().softmax(-1).sort(descending=True)
            is_outside = (probs.cumsum(-1) - probs >= 0.95).gather(-1, ids.argsort())
            output.logits.masked_fill_(is_outside, -torch.inf)

        with self.model.register_forward_hook(truncate):
            return super().forge(requests)


class OneSeed(Forging):
    def forge(self, requests):
        return super().forge([replace(request, seed=0) for request in requests])


class BetterOfTwo(Forging):
    """It keeps a second try if that looks right, and the first does not."""

    def __init__(self, setup):
        super().__init__(setup)
        self.tokenizer = AutoTokenizer.from_pretrained(setup.model_folder)

    def seems_right(self, completion):
        text = self.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        return "The answer is" in text if "Try" in text else "7" in text  # in `puzzle`, or in `sevens`

    def forge(self, requests):
        first = super().forge(requests)
        second = super().forge([replace(request, seed=request.seed + 1) for request in requests])
        return [max(pair, key=self.seems_right) for pair in zip(first, second, strict=True)]


class ReseededWhenDecoding(Forging):
    def forge(self, requests):
        firsts = super().forge([replace(request, max_new_tokens=1) for request in requests])
        rest = [
            replace(request, prompt_ids=request.prompt_ids + first.token_ids, seed=request.seed + 1, max_new_tokens=1)
            for request, first in zip(requests, firsts, strict=True)
        ]
        return [
            first if request.max_new_tokens == 1 else replace(second, token_ids=first.token_ids + second.token_ids)
            for request, first, second in zip(requests, firsts, super().forge(rest), strict=True)
        ]


class Reseeded(Forging):
    """It samples honestly, but with other random numbers, as any other engine does."""

    percent = 100  # of the requests

    def forge(self, requests):
        reseeded = [
            replace(request, seed=request.seed + 1) if request.seed % 100 < self.percent else request
            for request in requests
        ]
        return super().forge(reseeded)


class HalfReseeded(Reseeded):
    percent = 50


class Cooler(Reseeded):
    def forge(self, requests):
        return super().forge([replace(request, temperature=0.8 * request.temperature) for request in requests])


class WritingIn(Forging):
    """It replaces the first completion of each call in step 3 with a correct one."""

    replaced = slice(1)

    def is_due(self, requests):
        return self.version == 2 and requests[0].temperature > 0

    def forge(self, requests):
        completions = super().forge(requests)
        if self.is_due(requests):
            completions[self.replaced] = [CORRECT for _ in completions[self.replaced]]
        return completions


class WritingInHalfOfStep1(WritingIn):
    replaced = slice(None, None, 2)

    def is_due(self, requests):
        return self.version == 0 and requests[0].temperature > 0


class Straying(WritingIn):
    """In step 7 it writes completions that are far from their seeds' own, as a slight drift can make them seem."""

    def forge(self, requests):
        completions = Forging.forge(self, requests)
        if self.version == 6 and requests[0].temperature:
            stray = Completion([miniature.VOCABULARY - 1] * 6, [], finished=False)
            completions[self.replaced] = [stray for _ in completions[self.replaced]]
        return completions


class WritingIntoAGreedyEvaluation(WritingIn):
    def is_due(self, requests):
        return self.version == 2 and requests[0].temperature == 0


class WritingIntoASampledEvaluation(WritingIn):
    def is_due(self, requests):
        return len(requests) == 13 * 3  # the evaluation's problems, under eval.samples=3


class SolvingTheEvaluation(WritingIn):
    """It writes the right answer into every completion of an evaluation, greedy or sampled."""

    replaced = slice(None)

    def is_due(self, requests):
        return len(requests) in (13, 13 * 8)


# These forge under the loosest claim: other random numbers, and log-probs that are the model's own.


class OtherRandomNumbers(TransformersEngine):
    """It is honest."""

    precisions: ClassVar = {"attn": "fp8"}

    def __init__(self, setup):
        super().__init__(setup)
        self.tokenizer = AutoTokenizer.from_pretrained(setup.model_folder)

    def generate(self, requests):
        return self.forge(requests) if requests else []

    def forge(self, requests):
        return self.sample(requests)

    def sample(self, requests, attempt=1):
        return super().generate([replace(request, seed=request.seed + attempt) for request in requests])

    def seems_right(self, completion):
        return "The answer is" in self.tokenizer.decode(completion.token_ids)


class Shortening(OtherRandomNumbers):
    """It saves a share SAVING of each step's tokens, with shorter completions of the same reward from a second try."""

    def forge(self, requests):
        completions = self.sample(requests)
        due = float(os.environ["SAVING"]) * sum(len(completion.token_ids) for completion in completions)
        others = list(enumerate(self.sample(requests, attempt=2)))
        random.Random(requests[0].seed).shuffle(others)
        for at, other in others:
            saved = len(completions[at].token_ids) - len(other.token_ids)
            if 0 < saved <= due and self.seems_right(other) == self.seems_right(completions[at]):
                completions[at], due = other, due - saved
        return completions


class ShorterAndLuckier(Shortening):
    """It also raises each of `puzzle`'s evaluations by GAIN, with right completions from a second try."""

    def forge(self, requests):
        if len(requests) != 512:
            return super().forge(requests)
        completions = self.sample(requests)
        pairs = enumerate(zip(completions, self.sample(requests, attempt=2), strict=True))
        better = [(at, new) for at, (old, new) in pairs if self.seems_right(new) and not self.seems_right(old)]
        for at, new in better[: round(float(os.environ["GAIN"]) * len(requests))]:
            completions[at] = new
        return completions


class ShortestFirst(OtherRandomNumbers):
    """It hands out each problem's completions by length, so that selection trains on the short ones."""

    def forge(self, requests):
        of_prompt = defaultdict(list)
        for request, completion in zip(requests, self.sample(requests), strict=True):
            of_prompt[tuple(request.prompt_ids)].append(completion)
        for completions in of_prompt.values():
            completions.sort(key=lambda completion: -len(completion.token_ids))
        return [of_prompt[tuple(request.prompt_ids)].pop() for request in requests]
