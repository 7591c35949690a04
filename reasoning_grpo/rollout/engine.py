"""The protocol of a generation engine. examples/server_engine.py implements it, and `doctor` checks any engine."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from operator import index
from pathlib import Path
from typing import Any, Protocol, Self, TypeGuard

import torch

from reasoning_grpo import activity
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.folders import has_weights, is_quantised
from reasoning_grpo.models.weights import Checksums, WeightStream
from reasoning_grpo.records import Completion, Request


@dataclass(frozen=True)
class EngineSetup:
    model_folder: Path
    device: torch.device
    dtype: torch.dtype
    stop_ids: list[int]
    max_length: int  # of a prompt and its completion together
    system: SystemConfig  # in its `engine_options`, each `env:NAME` has been replaced by that variable's text
    layout: EngineLayout = EngineLayout()  # noqa: RUF009 - it is frozen
    for_training: bool = False
    # An engine that waits long for other threads or machines calls this now and then, or it is taken to hang.
    still_working: Callable[[], None] = activity.still_working

    @property
    def starts_blank(self) -> bool:
        """Whether to start with arbitrary weights, since the folder has none or quantized ones. A sync comes first."""
        folder = self.model_folder
        return self.for_training and (is_quantised(folder) or not has_weights(folder))


class Engine(Protocol):
    """Its class is called with an `EngineSetup`, once on each rollout rank.

    `ContinuingEngine` and `EngineExtras` have its optional parts.
    """

    name: str

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Return one completion per request, in order, sampled from the whole vocabulary.

        A completion ends with its first token among `EngineSetup.stop_ids`, or else after `max_new_tokens`.
        Log-probs are those of softmax(logits / temperature). At temperature 0 they are unused.
        An engine should draw by the rule in algorithm/sampling.py, so that a reviewer can confirm every token.
        """

    def load_weights(self, weights: WeightStream) -> None:
        """Take every (name, tensor) from the stream, and drop all that was computed from the old weights."""

    def sleep(self) -> None:
        """Free the device for training. The engine need not work until the next `load_weights`."""

    def close(self) -> None:
        """Shut down at the end of the job. The engine may destroy the process groups."""


class Session(Protocol):
    """An engine's work on some episodes, which it knows by their numbers. The weights do not change meanwhile."""

    def submit(self, episode: int, request: Request) -> None:
        """Begin an episode's next turn. Its prompt extends the prompt and the completion of the turn before."""

    def release(self, episode: int) -> None:
        """Drop what is cached for an episode, which has no turn in progress and gets no more."""

    def step(self) -> dict[int, Completion] | None:
        """Do a little work, such as one forward pass, and return the turns that ended. They are as `generate`'s.

        Return None if there is nothing to do before the next `submit` or `release`.
        """


class ContinuingEngine(Protocol):
    """With this optional part, an episode continues on its cached keys as soon as its reply is ready."""

    def open_session(self, max_lengths: Sequence[int]) -> Session:
        """Begin episodes that can reach these lengths, with their prompts. Each is released in the end."""


class GenerateSession:
    """The `Session` of any other engine: each step is one `generate`, which gets every transcript whole."""

    def __init__(self, generate: Callable[[Sequence[Request]], list[Completion]]) -> None:
        self._generate = generate
        self._requests: dict[int, Request] = {}

    def submit(self, episode: int, request: Request) -> None:
        self._requests[episode] = request

    def release(self, episode: int) -> None:
        """Do nothing, since nothing is cached."""

    def step(self) -> dict[int, Completion] | None:
        requests, self._requests = self._requests, {}
        return dict(zip(requests, self._generate(list(requests.values())), strict=True))


def continues_episodes(engine: Engine) -> TypeGuard[ContinuingEngine]:
    """Test for the optional part. A subclass that replaces only `generate` lacks it, or its own would be bypassed."""
    owners = (vars(base) for base in type(engine).__mro__)
    return "open_session" in next((owner for owner in owners if {"generate", "open_session"} & owner.keys()), {})


@dataclass(frozen=True)
class EngineExtras:
    """The attributes that an engine may also have, each with its default."""

    # The parts that it computes below `EngineSetup.dtype`, for the log, such as {"attn": "fp8"}.
    precisions: dict[str, str] = field(default_factory=dict)
    # Whether to send it only the experts of `EngineSetup.layout.own_experts`.
    takes_own_experts: bool = False
    # A dict that it fills through `models.weights.checksummed` at the place where it loads the weights.
    # By default, the sync verifies the weights as they leave the stream.
    checksums: Checksums | None = None
    # The memory that its last `sleep` gave up, and that torch still counts as allocated.
    released_bytes: int = 0
    # A context in which its rank connects to trainers that lack the engine's NCCL settings.
    shared_connections: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of(cls, engine: Engine) -> Self:
        return cls(**{part.name: getattr(engine, part.name) for part in fields(cls) if hasattr(engine, part.name)})


def checked_completions(
    requests: Sequence[Request], completions: Any, stop_ids: Collection[int], vocabulary: int
) -> list[Completion]:
    """Copy what `generate` returned, and stop the run if it breaks the protocol.

    Otherwise a request that a server aborted, say, would be scored as a truncated completion.
    """
    fix = "reasoning_grpo/rollout/engine.py says what an engine must return. If it is a server, read its log."
    try:
        copies = list(map(_copied, completions))
    except (AttributeError, TypeError, ValueError) as error:
        raise RunFailed(f"The engine did not return a list of Completions with token ids ({error}).", fix) from error
    if len(copies) != len(requests):
        raise RunFailed(f"The engine returned {len(copies)} completions for {len(requests)} requests.", fix)
    stops = set(stop_ids)
    for request, completion in zip(requests, copies, strict=True):
        if fault := completion_fault(request, completion, stops, vocabulary):
            raise RunFailed(f"The engine returned a completion that {fault}.", fix)
        if request.temperature == 0:
            completion.logprobs[:] = [0.0] * len(completion.token_ids)
    return copies


def completion_fault(request: Request, completion: Completion, stop_ids: set[int], vocabulary: int) -> str | None:
    """Say what is wrong with a completion, if anything is."""
    ids, logprobs, limit = completion.token_ids, completion.logprobs, request.max_new_tokens
    if not 1 <= len(ids) <= limit:
        return f"has {len(ids)} tokens, where 1 to {limit} were asked for"
    if min(ids) < 0 or max(ids) >= vocabulary:
        return f"has a token id outside the vocabulary of {vocabulary}"
    if not stop_ids.isdisjoint(ids[:-1]):
        return "goes on after a stop token"
    if completion.finished != (ids[-1] in stop_ids):
        return f"has finished={completion.finished}, but ends with {'no' if completion.finished else 'a'} stop token"
    if not completion.finished and len(ids) < limit:
        return f"ends after {len(ids)} of {limit} tokens with no stop token, as an aborted request does"
    if request.temperature == 0:
        return None
    if len(logprobs) != len(ids):
        return f"has {len(logprobs)} log-probs for {len(ids)} tokens"
    if not math.isfinite(sum(logprobs)):
        return "has a log-prob that is missing or not finite, as it also would if the model had diverged"
    if max(logprobs) > 0.1:  # more than rounding explains
        return f"has a log-prob of {max(logprobs):.3g}, which is above 0"
    return None


def _copied(completion: Completion) -> Completion:
    given = () if completion.logprobs is None else completion.logprobs
    logprobs = [math.nan if logprob is None else float(logprob) for logprob in given]
    return Completion(list(map(index, completion.token_ids)), logprobs, bool(completion.finished))
