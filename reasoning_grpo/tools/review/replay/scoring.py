"""What the trainer's model says of recorded answers, token by token. It generates nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from reasoning_grpo.config import changed
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.shards import local
from reasoning_grpo.models.onednn import onednn_linear, suits_onednn
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Sample
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import trainer_setup
from reasoning_grpo.training.batching import DUMMY_SAMPLE
from reasoning_grpo.training.fsdp.logprobs import DEVICE_CHUNK_LOGITS, plan_chunks
from reasoning_grpo.training.fsdp.packing import Pack, common_length, pack_samples
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from reasoning_grpo.training.learner import Learner

CPU_CHUNK_LOGITS = 2**23
CPU_BATCH_FACTOR = 4  # a CPU's micro-batch is small for the sake of its activations, and scoring keeps none
# The truncations that a sampler might hide. A nucleus ends at the largest k.
TOP_K, TOP_P = (1, 2, 5, 10, 20, 50, 100), (0.8, 0.9, 0.95, 0.99)
TAILS = [*(f"outside the top {k}" for k in TOP_K), *(f"outside the top {p:.0%}" for p in TOP_P)]
Measure = Callable[[Tensor, Tensor, Tensor], Tensor]  # (logits, each target's row, targets) -> a row for each target


@dataclass(frozen=True)
class Tally:
    """Sums over any number of tokens."""

    counts: Tensor  # observed and expected, for each of TAILS and then for each id
    lean: Tensor  # how far the tokens lean toward the likely ones, and the variance of that

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.counts + other.counts, self.lean + other.lean)


@dataclass(frozen=True)
class Draws:
    """For each answer, a value for each token."""

    logprobs: list[Tensor]
    rarity: list[Tensor]  # the chance of a token that is no likelier
    below: list[Tensor]  # the chance of a lower id
    tally: Tally


class Scorer:
    """Every rank calls every method. Only the first passes the samples, and gets the result."""

    def __init__(self, rank: RankContext, learner: Learner) -> None:
        self._learner, self._job, self._temperature = learner, rank.job, rank.config.rollout.temperature
        self._vocabulary = model_shape(rank.model_folder).config.vocab_size
        self._copied_version = learner.version
        if isinstance(learner.trainer, FsdpTrainer):
            self._policy = learner.trainer.policy
        else:  # the protocol shows no logits, so a copy of the weights in our model gives them
            without_reference = replace(rank, config=changed(rank.config, {"loss.kl_weight": 0}))
            self._policy = FsdpTrainer(trainer_setup(without_reference), rank.layout).policy

    def draws(self, samples: Sequence[Sample]) -> Draws:
        counts = torch.zeros(2, len(TAILS) + self._vocabulary, device=self._job.device)
        answers = self._score(samples, partial(self._measured, partial(measure_draws, self._temperature, counts)))
        dist.all_reduce(counts)
        logprobs, rarity, below = ([one[:, column] for one in answers] for column in range(3))
        if not isinstance(self._learner.trainer, FsdpTrainer):
            logprobs = self._score(samples, lambda batch: self._learner.score(batch or [DUMMY_SAMPLE]).cpu())
        lean = sum((one[:, 3:].double().sum(0) for one in answers), torch.zeros(2).double())
        return Draws(logprobs, rarity, below, Tally(counts.cpu().double(), lean))

    def shortfalls(self, samples: Sequence[Sample]) -> list[Tensor]:
        """By how many nats each token trails the greedy one."""
        return self._score(samples, partial(self._measured, _shortfall))

    def _score(self, samples: Sequence[Sample], by_token: Callable[[list[Sample]], Tensor]) -> list[Tensor]:
        job, everyone = self._job, range(self._job.ranks)
        self._follow_the_trainer()
        budget = self._learner.micro_batch_tokens * (CPU_BATCH_FACTOR if job.device.type == "cpu" else 1)
        batches = list(_micro_batches(samples, budget))
        batches += [{}] * (-len(batches) % job.ranks)  # every rank must join every collective
        scored: dict[int, Tensor] = {}
        for batch in job.everyone.scatter({rank: batches[rank :: job.ranks] for rank in everyone}, everyone) or []:
            values, lengths = by_token(list(batch.values())), [len(one.completion.token_ids) for one in batch.values()]
            if batch:
                scored |= {number: own.clone() for number, own in zip(batch, values.split(lengths), strict=True)}
        gathered = {number: one for part in job.everyone.gather(scored, everyone) for number, one in part.items()}
        return [gathered[number] for number in range(len(samples))]

    @torch.no_grad()
    def _measured(self, measure: Measure, batch: list[Sample]) -> Tensor:
        pack = pack_samples(batch or [DUMMY_SAMPLE])
        with fast_products(self._job):
            return self._policy(pack, partial(_in_chunks, pack, measure) if batch else lambda *_: torch.empty(0))

    def _follow_the_trainer(self) -> None:
        if not isinstance(self._learner.trainer, FsdpTrainer) and self._copied_version != self._learner.version:
            weights = self._learner.weights()
            for name, tensor in self._policy.stored().items():
                local(tensor).copy_(weights.tensor(name))
            self._copied_version = weights.version


def measure_draws(temperature: float, counts: Tensor, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """For each target, what `Draws` holds of it. It also adds to the counts."""
    logprobs = logits.div_(temperature).log_softmax(-1)
    own, chances = logprobs[rows, targets], logprobs.exp_()
    best, ids = chances.topk(min(TOP_K[-1], chances.shape[1]))
    covered = best.cumsum(-1)
    sizes = torch.cat(
        [
            ids.new_tensor(TOP_K).expand(len(ids), -1),
            (covered[:, None] < covered.new_tensor(TOP_P)[:, None]).sum(-1) + 1,
        ],
        dim=1,
    ).clamp(max=ids.shape[1])
    likelier = ((ids[rows] == targets[:, None]).cumsum(-1) == 0).sum(-1, keepdim=True)
    observed, expected = counts
    observed += torch.cat([(likelier >= sizes[rows]).sum(0), targets.bincount(minlength=chances.shape[1])])
    tails = (1 - covered.gather(1, sizes - 1)).clamp(min=0)
    expected += rows.bincount().float() @ torch.cat([tails, chances], dim=1)

    # Most tokens are among the best few, whose rarity needs no further pass over the vocabulary.
    chance = chances[rows, targets]
    rarity = 1 - (best[rows] * (best[rows] > chance[:, None])).sum(-1)
    rare = ((rarity < 1e-3) | (chance < best[rows, -1])).nonzero()[:, 0]
    rarity[rare] = (chances[rows[rare]] * (chances[rows[rare]] <= chance[rare, None])).sum(-1)
    below = chances.cumsum_(-1)[rows, targets] - chance
    return torch.stack([own, rarity, below, *_lean(best[rows], chance)], dim=1)


def _lean(best: Tensor, chance: Tensor) -> tuple[Tensor, Tensor]:
    """The middle of a token's rank, from -½ for the rarest to ½ for the likeliest, and a bound on its variance.

    Its mean is 0 for a draw from the model. All tokens outside `best` share the lowest rank.
    """
    chance = chance.maximum(best[:, -1])[:, None]
    likelier = (best * (best > chance)).sum(-1)
    rarer = (1 - (best * (best >= chance)).sum(-1)) * (chance[:, 0] > best[:, -1])
    return (rarer - likelier) / 2, (1 - best.pow(3).sum(-1)).clamp(min=0) / 12


def _shortfall(logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    return logits.amax(-1)[rows] - logits[rows, targets]


def _in_chunks(pack: Pack, measure: Measure, hidden: Tensor, projection: Tensor) -> Tensor:
    device = hidden.device
    chunk_rows = max(1, (CPU_CHUNK_LOGITS if device.type == "cpu" else DEVICE_CHUNK_LOGITS // 4) // len(projection))
    distinct, rows, sizes = plan_chunks(pack.predictors, chunk_rows)
    states = hidden[distinct.to(device)].split(chunk_rows)
    chunks = zip(states, rows.to(device).split(sizes), pack.targets.to(device).split(sizes), strict=True)
    return torch.cat([measure(linear(part, projection).float(), *rest) for part, *rest in chunks]).cpu()[pack.places]


def _micro_batches(samples: Sequence[Sample], budget: int) -> Iterator[dict[int, Sample]]:
    """By their numbers. Sorted, so that whatever starts alike is computed once."""
    batch: dict[int, Sample] = {}
    size, previous = 0, list[int]()
    for ids, number in sorted((sample.input_ids, number) for number, sample in enumerate(samples)):
        size += len(ids) - common_length(np.array(previous), np.array(ids))
        if batch and size > budget:
            yield batch
            batch, size = {}, len(ids)
        batch[number], previous = samples[number], ids
    if batch:
        yield batch


@contextmanager
def fast_products(job: Job) -> Iterator[None]:
    """With torch's default kernel in the place of oneDNN's, scoring takes about 30% longer on an AMD CPU."""
    if suits_onednn(job.device, job.dtype):
        with torch.compiler.set_stance("force_eager"), _OneDnnProducts():  # the compiler cannot take this kernel
            yield
    else:
        yield


class _OneDnnProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and args[0].numel():
            return onednn_linear(*args)
        return func(*args, **kwargs or {})
