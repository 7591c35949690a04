"""Score recorded completions token by token, on the logits of the trainer's model. Nothing is generated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from reasoning_grpo.algorithm.sampling import CPU_CHUNK_LOGITS, noised_logits, request_states
from reasoning_grpo.algorithm.seeds import sample_seed, segment_seed, turn_seed
from reasoning_grpo.config import changed
from reasoning_grpo.distributed.shards import local
from reasoning_grpo.launch.stages import RankContext, trainer_setup
from reasoning_grpo.models.onednn import fast_matmul
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Sample, SampleId, turns_of
from reasoning_grpo.tools.review.records.recorded import Recorded
from reasoning_grpo.training.batching import DUMMY_SAMPLE
from reasoning_grpo.training.checked import protocol_error
from reasoning_grpo.training.fsdp.packing import common_length, pack_samples
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from reasoning_grpo.training.learner import Learner
from reasoning_grpo.training.protocol import LogitsFunction, LogitsTrainer

CPU_BATCH_FACTOR = 4  # a CPU's micro-batch is small for the sake of its activations, and scoring keeps none
# The truncations that a sampler might hide. A nucleus ends at the largest k.
TOP_K, TOP_P = (1, 2, 5, 10, 20, 50, 100), (0.8, 0.9, 0.95, 0.99)
TAILS = [*(f"outside the top {k}" for k in TOP_K), *(f"outside the top {p:.0%}" for p in TOP_P)]


@dataclass(frozen=True)
class Tally:
    """Sums over any number of tokens."""

    counts: Tensor  # (2, tails + vocabulary): observed and expected, for each of TAILS and then for each token id
    rank_bias: Tensor  # (2,): how far the tokens' ranks lean toward the likely ones, and the variance of that

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.counts + other.counts, self.rank_bias + other.rank_bias)


@dataclass(frozen=True)
class Draws:
    """What the model says of sampled tokens. Each list has one tensor of shape (tokens,) per sample."""

    logprobs: list[Tensor]
    rarity: list[Tensor]  # the probability of drawing a token that is no likelier
    shortfalls: list[Tensor]  # by how many nats the token trails the one that its seed draws
    tally: Tally  # it and `rarity` are 0 for greedy tokens

    @property
    def shortfall(self) -> float:
        return torch.cat(self.shortfalls).sum().item()

    @property
    def surprisal(self) -> float:
        return -torch.cat(self.logprobs).sum().item()


class LogitsCopy:
    """Implements `LogitsTrainer` for a trainer that does not, with a copy of its weights in the FSDP trainer."""

    def __init__(self, rank: RankContext, learner: Learner) -> None:
        without_reference = replace(rank, config=changed(rank.config, {"loss.kl_weight": 0}))
        self._copy = FsdpTrainer(trainer_setup(without_reference))
        self._learner, self._version = learner, 0

    def map_logits(self, samples: Sequence[Sample], function: LogitsFunction) -> Tensor:
        if self._version != self._learner.version:
            weights = self._learner.weights()
            for name, tensor in self._copy.sharded_weights().items():
                local(tensor).copy_(weights.shard(name))
            self._version = weights.version
        return self._copy.map_logits(samples, function)


class Scorer:
    """Every rank calls every method. Only rank 0 passes the samples, and gets the result."""

    def __init__(self, rank: RankContext, learner: Learner) -> None:
        self._config, self._job, self._learner = rank.config, rank.job, learner
        self._model = learner.trainer if isinstance(learner.trainer, LogitsTrainer) else LogitsCopy(rank, learner)
        self._vocabulary = model_shape(rank.model_folder).config.vocab_size

    def draws(self, recorded: Recorded) -> Draws:
        counts = torch.zeros(2, len(TAILS) + self._vocabulary, device=self._job.device)
        measured = self._score(recorded.samples, partial(self._measure, counts, recorded))
        dist.all_reduce(counts)
        shortfalls, logprobs, rarity = ([values[:, column] for values in measured] for column in range(3))
        if isinstance(self._model, LogitsCopy):  # the log-probs to confirm are those of the trainer itself
            logprobs = self.logprobs(recorded.samples)
        rank_bias = sum((values[:, 3:].double().sum(0) for values in measured), torch.zeros(2).double())
        return Draws(logprobs, rarity, shortfalls, Tally(counts.cpu().double(), rank_bias))

    def logprobs(self, samples: Sequence[Sample]) -> list[Tensor]:
        with fast_matmul(self._job.device, self._job.dtype):
            return self._score(samples, lambda batch: self._learner.score(turns_of(batch or [DUMMY_SAMPLE])).cpu())

    def _measure(self, counts: Tensor, recorded: Recorded, episodes: list[Sample]) -> Tensor:
        """Return (tokens, 5): each token's shortfall, and then the columns of `measure_draws`."""
        temperature, batch = self._config.rollout.temperature, turns_of(episodes)
        if not recorded.temperature:
            return self._map_logits(partial(_measure_greedy, temperature), batch)
        seeds = _noise_states(episodes or [DUMMY_SAMPLE], self._config.seed or 0, recorded.segment)
        remaining = seeds[self._order_of_targets(batch)].to(self._job.device)

        def measure(logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
            nonlocal remaining
            states, remaining = remaining[: len(targets)], remaining[len(targets) :]
            shortfalls = seeded_shortfalls(temperature, states, logits, rows, targets)
            return torch.cat([shortfalls[:, None], measure_draws(temperature, counts, logits, rows, targets)], dim=1)

        return self._map_logits(measure, batch)

    def _order_of_targets(self, batch: list[Sample]) -> Tensor:
        """Return the numbers of the batch's tokens, in the order in which `map_logits` will pass them."""
        if not self._config.system.has_custom_trainer or isinstance(self._model, LogitsCopy):
            return pack_samples(batch or [DUMMY_SAMPLE]).places.argsort()
        numbers = count()
        return self._map_logits(lambda *given: torch.tensor([next(numbers) for _ in given[-1]]), batch).argsort()

    def _score(self, samples: Sequence[Sample], per_token: Callable[[list[Sample]], Tensor]) -> list[Tensor]:
        """Divide the samples among the ranks, and gather each sample's part of what `per_token` returns."""
        job, ranks, on_cpu = self._job, range(self._job.ranks), self._job.device.type == "cpu"
        budget = self._config.system.micro_batch(on_cpu) * (CPU_BATCH_FACTOR if on_cpu else 1)
        batches = list(_micro_batches(samples, budget))
        batches += [[]] * (-len(batches) % job.ranks)  # every rank must join every collective
        scored: dict[SampleId, Tensor] = {}
        for batch in job.everyone.scatter({rank: batches[rank :: job.ranks] for rank in ranks}, ranks) or []:
            values = per_token(batch)
            if batch:
                parts = values.split([sample.sampled_tokens for sample in batch])
                scored |= {sample.id: part.clone() for sample, part in zip(batch, parts, strict=True)}
        for of_rank in job.everyone.gather(scored, ranks):
            scored |= of_rank
        return [scored[sample.id] for sample in samples]

    @torch.no_grad()
    def _map_logits(self, function: LogitsFunction, batch: list[Sample]) -> Tensor:
        if not batch:  # `function` may keep counts, to which a dummy batch must not add
            batch, function = [DUMMY_SAMPLE], _shortfall
        with fast_matmul(self._job.device, self._job.dtype):
            values = self._model.map_logits(batch, function)
        tokens = sum(len(sample.completion.token_ids) for sample in batch)
        if not isinstance(values, Tensor) or values.shape[:1] != (tokens,):
            raise protocol_error("`map_logits` must return a tensor with one row per completion token")
        return values.cpu()


def _noise_states(samples: Sequence[Sample], run_seed: int, segment: int) -> Tensor:
    """Return the sampling rule's state for each sampled token: (tokens,)."""
    seeds = []
    for sample in samples:
        of_segment = segment_seed(sample_seed(run_seed, sample.id), segment)
        numbers = [number for number, turn in enumerate(sample.turns) if turn.tokens]
        seeds += [turn_seed(of_segment, number) for number in numbers or [0]]
    positions = [len(turn.prompt_ids) - 1 + torch.arange(turn.sampled_tokens) for turn in turns_of(samples)]
    counts = torch.tensor(list(map(len, positions)))
    return request_states(torch.tensor(seeds).repeat_interleave(counts), torch.cat(positions))


def seeded_shortfalls(temperature: float, states: Tensor, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """Return by how many nats each target trails the token that its seed draws: (targets,)."""
    size = max(1, CPU_CHUNK_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    shortfalls = []
    for own_rows, own_states, tokens in zip(rows.split(size), states.split(size), targets.split(size), strict=True):
        noised = noised_logits(logits[own_rows], own_states, temperature)
        shortfalls.append(noised.amax(-1) - noised.gather(1, tokens[:, None])[:, 0])
    return torch.cat(shortfalls) / temperature


def measure_draws(temperature: float, counts: Tensor, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """Add the targets to `counts`, and return (targets, 4): log-prob, rarity, rank bias and its variance."""
    logprobs = logits.div_(temperature).log_softmax(-1)
    target_logprobs, probs = logprobs[rows, targets], logprobs.exp_()
    best, ids = probs.topk(min(TOP_K[-1], probs.shape[1]))
    covered = best.cumsum(-1)
    top_k_sizes = ids.new_tensor(TOP_K).expand(len(ids), -1)
    top_p_sizes = (covered[:, None] < covered.new_tensor(TOP_P)[:, None]).sum(-1) + 1
    sizes = torch.cat([top_k_sizes, top_p_sizes], dim=1).clamp(max=ids.shape[1])
    likelier = ((ids[rows] == targets[:, None]).cumsum(-1) == 0).sum(-1, keepdim=True)
    observed, expected = counts
    observed += torch.cat([(likelier >= sizes[rows]).sum(0), targets.bincount(minlength=probs.shape[1])])
    tails = (1 - covered.gather(1, sizes - 1)).clamp(min=0)
    expected += rows.bincount(minlength=len(probs)).float() @ torch.cat([tails, probs], dim=1)

    # Most tokens are among the best few, whose rarity needs no further pass over the vocabulary.
    target_probs = probs[rows, targets]
    rarity = 1 - (best[rows] * (best[rows] > target_probs[:, None])).sum(-1)
    rare = ((rarity < 1e-3) | (target_probs < best[rows, -1])).nonzero()[:, 0]
    rarity[rare] = (probs[rows[rare]] * (probs[rows[rare]] <= target_probs[rare, None])).sum(-1)
    return torch.stack([target_logprobs, rarity, *_rank_bias(best[rows], target_probs)], dim=1)


def _rank_bias(best: Tensor, target_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's mid-rank, from -½ for the rarest to ½ for the likeliest, and a bound on its variance.

    Its mean is 0 for a draw from the model. All tokens outside `best` share the lowest rank.
    """
    probs = target_probs.maximum(best[:, -1])[:, None]
    likelier = (best * (best > probs)).sum(-1)
    rarer = (1 - (best * (best >= probs)).sum(-1)) * (probs[:, 0] > best[:, -1])
    return (rarer - likelier) / 2, (1 - best.pow(3).sum(-1)).clamp(min=0) / 12


def _measure_greedy(temperature: float, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """Return the same columns for greedy tokens. The log-probs are those at the training's temperature."""
    logprobs = logits.div_(temperature).log_softmax(-1)
    return pad(torch.stack([_shortfall(logprobs, rows, targets), logprobs[rows, targets]], dim=1), (0, 3))


def _shortfall(logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    return logits.amax(-1)[rows] - logits[rows, targets]


def _micro_batches(samples: Sequence[Sample], budget: int) -> Iterator[list[Sample]]:
    """Pack the samples in sorted order, so that a shared prefix is computed once."""
    batch: list[Sample] = []
    size, previous = 0, list[int]()
    for sample in sorted(samples, key=lambda sample: sample.input_ids):
        ids = sample.input_ids
        size += len(ids) - common_length(np.array(previous), np.array(ids))
        if batch and size > budget:
            yield batch
            batch, size = [], len(ids)
        batch.append(sample)
        previous = ids
    if batch:
        yield batch
