"""One engine's part of a round: extend its answers by a segment, and grade those that end."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from reasoning_grpo.algorithm.seeds import segment_seed
from reasoning_grpo.config import Config
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.models.weights import Checksums, WeightStream, checksummed
from reasoning_grpo.records import Candidate, Completion, Problem, Request
from reasoning_grpo.rollout.engine import Engine
from reasoning_grpo.rollout.environment import Attempt, Environment


class Unfinished(NamedTuple):
    """An answer so far, as an engine is sent it."""

    problem: Problem
    prompt_ids: list[int]
    seed: int
    token_ids: list[int]
    segment: int  # the next


@dataclass(frozen=True)
class Assignment:
    answers: list[Unfinished]
    temperature: float
    segment_tokens: int


@dataclass(frozen=True)
class Reply:
    """Each segment holds the new tokens alone. That of an answer which ended is a candidate, graded as a whole."""

    segments: list[Completion | Candidate]
    lengths: list[int]
    engine_seconds: float


class Sampler:
    def __init__(self, config: Config, engine: Engine, environment: Environment, timer: PhaseTimer) -> None:
        self.engine = engine
        self._config = config
        self._environment = environment
        self._timer = timer
        self._weights_version = 0

    def load_weights(self, weights: WeightStream, version: int) -> Checksums:
        """Returns the checksums of what the engine says that it loaded, or else of what it took."""
        own, taken = getattr(self.engine, "checksums", None), Checksums()
        self.engine.load_weights(checksummed(weights, taken) if own is None else weights)
        self._weights_version = version
        return taken if own is None else own

    def extend(self, assignment: Assignment) -> Reply:
        with self._timer.phase("generation"):
            requests = [self._request(answer, assignment) for answer in assignment.answers]
            start = time.perf_counter()
            made = self.engine.generate(requests) if requests else []
            seconds = time.perf_counter() - start
        segments = [
            Completion([*one.token_ids], [*one.logprobs], one.finished, [(self._weights_version, len(one.token_ids))])
            for one in made
        ]
        with self._timer.phase("verification"):
            return Reply(self._graded(assignment, segments), [len(one.token_ids) for one in made], seconds)

    def warm_up(self) -> None:
        """Meet the longest prompt and a shrinking batch, sampled and greedy, before the clock starts."""
        config = self._config
        batch = min(config.system.engine_sequences, config.prompts_per_step * config.selection.candidates)
        for temperature, count in ((config.rollout.temperature, batch), (0.0, 2)):
            prompts = [[1] * config.data.max_prompt_tokens] + [[number % 8] for number in range(1, count)]
            lengths = [min(1 + number % 4, config.rollout.max_new_tokens) for number in range(count)]
            self.engine.generate(
                [Request(prompt, seed, temperature, lengths[seed]) for seed, prompt in enumerate(prompts)]
            )

    def _request(self, answer: Unfinished, assignment: Assignment) -> Request:
        """The engine reads the answer so far as a prompt, so each log-prob belongs to one version of the weights."""
        return Request(
            answer.prompt_ids + answer.token_ids,
            segment_seed(answer.seed, answer.segment),
            assignment.temperature,
            min(assignment.segment_tokens, self._tokens_left(answer)),
        )

    def _tokens_left(self, answer: Unfinished) -> int:
        return self._environment.max_new_tokens(answer.problem, answer.seed) - len(answer.token_ids)

    def _graded(self, assignment: Assignment, segments: Sequence[Completion]) -> list[Completion | Candidate]:
        ended: dict[int, Attempt] = {}
        for index, (answer, segment) in enumerate(zip(assignment.answers, segments, strict=True)):
            was_paused = len(segment.token_ids) == assignment.segment_tokens < self._tokens_left(answer)
            if segment.finished or not was_paused:
                whole = Completion(answer.token_ids + segment.token_ids, [], segment.finished)
                ended[index] = Attempt(answer.problem, answer.seed, whole)
        candidates = dict(zip(ended, self._environment.judge(list(ended.values())), strict=True))
        return [
            replace(candidates[index], completion=segment) if index in candidates else segment
            for index, segment in enumerate(segments)
        ]
