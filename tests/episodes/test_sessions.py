"""An episode continues on its cached keys, and as soon as its reply is ready."""

import math
import random

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.records import Completion, Problem, Sample, SampleId, turns_of
from reasoning_grpo.rollout.engine import EngineSetup, continues_episodes
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.rollout.transformers.session import TransformersSession
from reasoning_grpo.rollout.worker import RolloutWorker
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, FixedResponder, fixed_config
from tests import miniature, plain
from tests.rollout.faulty_engines import Cold

TURNS = ["bench.turns=8", "bench.reply_tokens=9", "bench.median_tokens=40", "rollout.max_new_tokens=160"]


class GenerateOnly(TransformersEngine):
    def generate(self, requests):
        return super().generate(requests)


class Uneven(FixedResponder):
    """Its replies have any length from 0, and each is ready with this chance whenever it is asked for."""

    def __init__(self, *arguments, chance):
        super().__init__(*arguments)
        self._chance, self._delays, self._held = chance, random.Random(0), {}

    def send(self, episodes):
        super().send(episodes)
        for episode, reply in super().receive(0, 0).items():
            self._held[episode] = reply and reply[: reply[0] % 10]

    def receive(self, seconds, enough):
        ready = [episode for episode in self._held if self._delays.random() < self._chance]
        if seconds == math.inf and not ready:
            ready = [*self._held][:1]
        return {episode: self._held.pop(episode) for episode in ready}


def start_engine(folder, stop_ids=(), kind=TransformersEngine, **system):
    return kind(EngineSetup(folder, torch.device("cpu"), torch.float32, [*stop_ids], 256, SystemConfig(**system)))


def episodes(engine, folder, stop_ids=(), make_responder=FixedResponder, temperature=1.0):
    config = load_config("guess", ["division=open", "seed=1", "data.max_prompt_tokens=40", *TURNS])
    environment = FixedEnvironment(config, folder, stop_ids)
    environment.responder = make_responder(config, environment)
    problems = [Problem(str(number), "", "") for number in range(3)]
    samples = [
        Sample(environment.prompt_ids(problem), Completion([], [], False), id=SampleId(1, group, n), problem=problem)
        for group, problem in enumerate(problems)
        for n in range(4)
    ]
    RolloutWorker(config, engine, environment, torch.float32, miniature.VOCABULARY).generate(samples, temperature, 160)
    return samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sequences", "temperature"),
    [("llama", 64, 0.0), ("llama", 64, 1.0), ("llama", 5, 1.0), ("qwen3_moe", 64, 1.0), ("deepseek_v3", 64, 1.0)],
)
def test_a_session_gives_what_generate_gives_whenever_the_replies_come(models, kind, sequences, temperature):
    folder, stop_ids = models(kind), [miniature.EOS, miniature.END_TURN]

    def played(engine, chance):
        return episodes(engine, folder, stop_ids, lambda *given: Uneven(*given, chance=chance), temperature)

    cached = played(start_engine(folder, stop_ids, engine_sequences=sequences), chance=0.3)
    anew = played(start_engine(folder, stop_ids, GenerateOnly), chance=1)
    assert [(one.completion.token_ids, one.turns) for one in cached] == [
        (one.completion.token_ids, one.turns) for one in anew
    ]
    assert {len(sample.turns) for sample in cached} == {8}
    if temperature:
        turns = turns_of(cached)
        expected = plain.logprobs(plain.load(folder), [(one.prompt_ids, one.completion.token_ids) for one in turns], 1)
        for turn, logprobs in zip(turns, expected, strict=True):
            assert turn.completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.slow
def test_each_token_of_eight_turns_runs_through_the_model_once(models):
    def prefilled_share(engine):
        counts = []
        engine.model.model.embed_tokens.register_forward_hook(lambda _, ids, out: counts.append(ids[0].numel()))
        samples = episodes(engine, models())
        sampled = sum(sample.sampled_tokens for sample in samples)
        given = sum(len(sample.prompt_ids) + len(sample.completion.token_ids) for sample in samples) - sampled
        return (sum(counts) - sampled) / given

    assert prefilled_share(start_engine(models())) <= 1
    assert prefilled_share(start_engine(models(), kind=GenerateOnly)) > 4


def test_a_slow_reply_holds_up_no_other_episode(models):
    class Slow(FixedResponder):
        """Episode 0 gets a reply only when the engine has nothing else to do."""

        def receive(self, seconds, enough):
            held = {} if seconds == math.inf or 0 not in self._replies else {0: self._replies.pop(0)}
            replies, self._replies = self._replies, held
            order.extend(replies)
            return replies

    order = []
    episodes(start_engine(models()), models(), make_responder=Slow)
    assert (len(order), order[-7:]) == (12 * 7, [0] * 7)


@pytest.mark.parametrize("returned", [None, {99: Completion([5], [-1.0], False)}, {0: Completion([], [], False)}])
def test_a_session_that_breaks_the_protocol_stops_the_run(models, monkeypatch, returned):
    monkeypatch.setattr(TransformersSession, "step", lambda self: returned)
    with pytest.raises(RunFailed):
        episodes(start_engine(models()), models())


def test_a_subclass_that_replaces_generate_is_never_bypassed(models):
    assert continues_episodes(start_engine(models()))
    assert not continues_episodes(start_engine(models(), kind=Cold))


def test_bench_refuses_turns_that_cannot_fit():
    with pytest.raises(BadInput, match=r"bench\.turns"):
        fixed_config(load_config("guess", ["bench.turns=30", "bench.reply_tokens=32"]), timed_steps=1)
