"""The rollout worker: it drives one rank's engine, and holds that engine to the protocol."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from reasoning_grpo.algorithm.seeds import derive_seed, sample_seed, segment_seed
from reasoning_grpo.config import Config
from reasoning_grpo.models.weights import Checksums, WeightStream, checksummed
from reasoning_grpo.records import NO_PROBLEM, Completion, Problem, Request, Sample, Status
from reasoning_grpo.rollout.engine import (
    Engine,
    EngineExtras,
    GenerateSession,
    Session,
    checked_completions,
    continues_episodes,
)
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.episodes import Responder, Segment
from reasoning_grpo.rollout.sampling_rule import follows_sampling_rule

# A real prompt gives about the same mismatch as a step's samples do, so one limit of the guard serves both.
PROBE_PROBLEM = Problem("probe", "A train covers 180 km in 2.5 hours. How long does it need for 252 km?", "")
# Prompt tokens, completions, and tokens per completion. In fp32 any one token shows a fault. In bfloat16 a few tokens
# can pass the guard's limit by rounding alone, so the mean needs many.
PROBE_SIZES = {torch.float32: (2, 4, 1), torch.bfloat16: (256, 16, 16)}


class RolloutWorker:
    def __init__(
        self, config: Config, engine: Engine, environment: Environment, dtype: torch.dtype, vocabulary: int
    ) -> None:
        self._config, self._environment, self._dtype, self._vocabulary = config, environment, dtype, vocabulary
        self._version = 0  # of the weights that the engine holds
        self.engine = engine
        self.engine_seconds = 0.0  # of the last `generate`

    @property
    def extras(self) -> EngineExtras:
        return EngineExtras.of(self.engine)

    def generate(self, samples: Sequence[Sample], temperature: float, segment_tokens: int) -> None:
        """Extend each sample by one segment, and mark those that have ended as GENERATED.

        A sample here keeps only that segment's log-probs. Rank 0 has the earlier ones.
        """
        if responder := self._environment.responder:
            self._extend_episodes(samples, responder, temperature, segment_tokens)
            return
        requests = [self._request(sample, temperature, segment_tokens) for sample in samples]
        for sample, segment in zip(samples, self._complete(requests), strict=True):
            token_ids = sample.completion.token_ids + segment.token_ids
            sample.completion = Completion(token_ids, segment.logprobs, segment.finished)
            sample.weight_versions = [*sample.weight_versions, (self._version, len(segment.token_ids))]
            if segment.finished or len(token_ids) == self._environment.max_new_tokens(sample):
                sample.status = Status.GENERATED

    def load_weights(self, weights: WeightStream, version: int) -> Checksums:
        """Give the engine new weights, and return their checksums for the sync to verify."""
        checksums = self.extras.checksums
        if checksums is None:
            weights = checksummed(weights, checksums := Checksums())
        self.engine.load_weights(weights)
        self._version = version
        return checksums

    def probe(self, step: int) -> list[Sample]:
        """Generate a few short completions with the newest weights, for the guard.

        Under lag the guard cannot use a step's own samples: the trainer no longer has the weights that made them.
        """
        config = self._config
        prompt_tokens, count, length = PROBE_SIZES[torch.bfloat16 if self.extras.precisions else self._dtype]
        prompt = self._environment.prompt_ids(PROBE_PROBLEM)[-min(prompt_tokens, config.data.max_prompt_tokens) :]
        length = min(length, config.rollout.max_new_tokens)
        seeds = [derive_seed(config.seed or 0, "probe", step, number) for number in range(count)]
        requests = [Request(prompt, seed, config.rollout.temperature, length) for seed in seeds]
        return [Sample(prompt, completion) for completion in self._complete(requests)]

    def warm_up(self) -> None:
        """Run the longest prompt and a shrinking batch, sampled and greedy, before the clock starts."""
        config = self._config
        batch = min(config.system.engine_sequences, config.prompts_per_step * config.selection.candidates)
        for temperature, count in ((config.rollout.temperature, batch), (0.0, 2)):
            prompts = [[1] * config.data.max_prompt_tokens] + [[number % 8] for number in range(1, count)]
            lengths = [min(1 + number % 4, config.rollout.max_new_tokens) for number in range(count)]
            self.engine.generate(
                [Request(prompt, seed, temperature, lengths[seed]) for seed, prompt in enumerate(prompts)]
            )

    def follows_sampling_rule(self) -> bool:
        return follows_sampling_rule(self._complete, self._vocabulary, self._config.max_sequence_length)

    def _extend_episodes(
        self, samples: Sequence[Sample], responder: Responder, temperature: float, segment_tokens: int
    ) -> None:
        starts = [len(sample.completion.token_ids) for sample in samples]
        limits = list(map(self._environment.max_new_tokens, samples))
        segment = Segment(samples, responder, limits, segment_tokens, self._config.seed or 0, temperature)
        if samples:
            segment.run(self._open_session(segment.max_lengths), self._checked)
        self.engine_seconds = segment.engine_seconds
        for sample, start in zip(samples, starts, strict=True):
            new_tokens = len(sample.completion.token_ids) - start
            sample.weight_versions = [*sample.weight_versions, (self._version, new_tokens)]

    def _open_session(self, max_lengths: Sequence[int]) -> Session:
        if continues_episodes(self.engine):
            return self.engine.open_session(max_lengths)
        return GenerateSession(self._complete)

    def _request(self, sample: Sample, temperature: float, segment_tokens: int) -> Request:
        """Make a partial rollout part of the prompt, so that each log-prob belongs to one version of the weights."""
        so_far = sample.completion.token_ids
        return Request(
            sample.prompt_ids + so_far,
            segment_seed(sample_seed(self._config.seed or 0, sample.id), segment=len(sample.weight_versions)),
            temperature,
            min(segment_tokens, self._environment.max_new_tokens(sample) - len(so_far)),
        )

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        start = time.perf_counter()
        completions = self.engine.generate(requests) if requests else []
        self.engine_seconds = time.perf_counter() - start
        return self._checked(requests, completions)

    def _checked(self, requests: Sequence[Request], completions: list[Completion]) -> list[Completion]:
        return checked_completions(requests, completions, self._environment.stop_ids, self._vocabulary)


# Rank 0 sends and receives every sample in every wave, so a sample travels without what the receiver does not need.


def without_logprobs(sample: Sample) -> Sample:
    """Copy a sample for a worker, which extends an episode in place and may be in this process."""
    completion = Completion(list(sample.completion.token_ids), [], finished=False)
    return replace(sample, completion=completion, turns=list(map(replace, sample.turns)))


def last_segment(sample: Sample) -> Sample:
    """Copy a worker's sample for rank 0, with only the tokens that this wave added."""
    completion, (_, length) = sample.completion, sample.weight_versions[-1]
    segment = Completion(completion.token_ids[-length:], completion.logprobs, completion.finished)
    return replace(sample, prompt_ids=[], problem=NO_PROBLEM, completion=segment)


def merge_segment(sample: Sample, segment: Sample) -> None:
    """Update rank 0's sample with what `last_segment` sent."""
    so_far, new = sample.completion, segment.completion
    so_far.token_ids.extend(new.token_ids)
    so_far.logprobs.extend(new.logprobs)
    sample.completion = Completion(so_far.token_ids, so_far.logprobs, new.finished)
    sample.status, sample.weight_versions = segment.status, segment.weight_versions
    sample.text, sample.verdict, sample.reward = segment.text, segment.verdict, segment.reward
    sample.turns, sample.pending_reply = segment.turns, segment.pending_reply
