"""A step's rounds on one rank, over an engine whose answers are scripted."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reasoning_grpo.rollout.dealing import Dealer
from reasoning_grpo.rollout.judging import open_judge
from reasoning_grpo.rollout.rounds import Rounds
from reasoning_grpo.rollout.sampler import Sampler

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import load_config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Problem, Verdict
from reasoning_grpo.rollout.environment import VerifiedEnvironment
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment
from reasoning_grpo.training.batching import step_samples
from reasoning_grpo.training.fsdp.packing import pack_samples
from tests.miniature import CHARACTERS, EOS, SPECIAL, VOCABULARY

PROBLEM = Problem("id", "3+4?", "7")


def ids(text):
    return [len(SPECIAL) + CHARACTERS.index(character) for character in text]


class ScriptedEngine:
    def __init__(self, answers):
        self.answers, self.calls = iter(answers), []

    def generate(self, requests):
        self.calls.append(requests)
        answers = [next(self.answers) for _ in requests]
        tokens = [[*ids(answer), EOS] if isinstance(answer, str) else answer for answer in answers]
        return [Completion(one, [-1.0] * len(one), finished=one[-1] == EOS) for one in tokens]


class Rig:
    def __init__(self, config, engine, environment, job):
        self.engine, timer = engine, PhaseTimer(torch.device("cpu"))
        self.sampler = Sampler(config, engine, environment, timer)
        self.rounds = Rounds(
            config, job.everyone, environment, Dealer(job.everyone, Layout(1), self.sampler, timer), timer
        )

    def sample(self, step, problems):
        return self.rounds.groups(step, SimpleNamespace(problems=lambda _: problems))


@pytest.fixture
def make_sampler(benchmark_file, models, job):
    def make(answers, *overrides, **changes):
        settings = {"group_size": 2, "candidates": 2, "min_candidates": "null", "seed": 1} | changes
        overrides += tuple(f"{'' if key == 'seed' else 'selection.'}{key}={value}" for key, value in settings.items())
        config = load_config(str(benchmark_file), overrides)
        return Rig(config, ScriptedEngine(answers), VerifiedEnvironment(config, Tokens(models(), config), judge), job)

    with open_judge(load_config(str(benchmark_file))) as judge:
        yield make


def test_two_draws_of_one_problem_are_two_groups(make_sampler):
    groups = make_sampler("0077", bounds="null").sample(1, [PROBLEM, PROBLEM])
    assert [(group.rewards, group.advantages) for group in groups] == [([0, 0], [0, 0]), ([1, 1], [0, 0])]


def test_each_group_holds_the_answers_to_its_own_prompt(make_sampler):
    sampler = make_sampler("7272")
    groups = sampler.sample(1, [PROBLEM, Problem("other", "1+1?", "2")])
    assert [request.prompt_ids for request in sampler.engine.calls[0]] == [g.prompt_ids for g in groups for _ in "12"]
    assert [group.rewards for group in groups] == [[1, 0], [0, 1]]


def test_only_problems_without_a_subset_are_topped_up(make_sampler):
    sampler = make_sampler("70" + "00" + "00" + "07" + "00" + "0", candidates=5, min_candidates=2)
    groups = sampler.sample(1, [PROBLEM] * 3)
    assert list(map(len, sampler.engine.calls)) == [6, 4, 1]
    assert [(len(g.candidates), g.chosen, g.rescued) for g in groups] == [
        (2, [0, 1], False),
        (4, [0, 3], True),
        (5, [], False),
    ]
    assert groups[1].advantages == pytest.approx([-(0.5**0.5), 0.5**0.5])  # over the chosen two alone


def test_a_cut_off_answer_is_wrong(make_sampler):
    (group,) = make_sampler([ids("7"), "7"]).sample(1, [PROBLEM])
    assert [candidate.verdict for candidate in group.candidates] == [Verdict.TRUNCATED, Verdict.CORRECT]


def test_odd_ids_reach_the_loss_unchanged(make_sampler):
    odd = [*ids("ab"), VOCABULARY - 1, *ids("7"), EOS]  # "ab" is one token; the last id has no text
    (group,) = make_sampler([odd, "1"]).sample(1, [PROBLEM])
    assert (group.candidates[0].text, group.rewards) == ("ab7", [1, 0])
    pack = pack_samples([one for one in step_samples([group], True).by_group[0] if one.advantage > 0])
    assert pack.targets[pack.places].tolist() == odd


def test_seeds_differ_across_runs_steps_draws_and_candidates(make_sampler):
    def seeds(run, step):
        sampler = make_sampler("0" * 12, seed=run, candidates=4, min_candidates=2)
        sampler.sample(step, [PROBLEM] * 3)
        return [request.seed for call in sampler.engine.calls for request in call]

    assert len({seed for run in (1, 2) for step in (1, 2) for seed in seeds(run, step)}) == 48
    assert seeds(1, 1) == seeds(1, 1)


def test_segments_are_joined_and_only_an_answer_that_has_ended_is_graded(make_sampler):
    """At most 5 tokens, in segments of 2, 2 and 1. Later steps are not begun."""
    first = [[*ids("7"), EOS], [EOS], ids("17"), ids("ab"), ids("77")]  # a stop at the edge, and one at once
    second = [[EOS], ids("c7"), ids("77")]  # a stop just past the edge
    third = [[EOS], ids("7")]  # a stop in the very last place, and an answer that is cut off
    schedule = ["rollout.max_new_tokens=5", "rollout.segments=3", "rollout.max_lag=2"]
    rig = make_sampler([*first, *second, *third], *schedule, candidates=5)
    rig.rounds.last_step = 1
    (group,) = rig.sample(1, [PROBLEM])
    assert [(one.text, one.verdict) for one in group.candidates] == [
        ("7", Verdict.CORRECT),
        ("", Verdict.WRONG),
        ("17", Verdict.WRONG),
        ("abc7", Verdict.CORRECT),
        ("77777", Verdict.TRUNCATED),
    ]
    assert [len(one.completion.logprobs) for one in group.candidates] == [2, 1, 3, 5, 5]
    assert [[request.max_new_tokens for request in call] for call in rig.engine.calls] == [[2] * 5, [2] * 3, [1] * 2]
    assert [request.prompt_ids for request in rig.engine.calls[2]] == [
        group.prompt_ids + ids(text) for text in ("abc7", "7777")
    ]
    assert [request.seed for request in rig.engine.calls[0]] == [derive_seed(1, 1, 0, number) for number in range(5)]
    assert len({request.seed for call in rig.engine.calls for request in call}) == 10


class Counting:
    """Each token is its place in the answer, and each log-prob is minus the version that the engine holds."""

    version = 0

    def load_weights(self, weights):
        self.version += 1

    def generate(self, requests):
        assert requests
        spans = [range(len(one.prompt_ids) - 1, len(one.prompt_ids) - 1 + one.max_new_tokens) for one in requests]
        return [Completion(list(span), [-self.version] * len(span), finished=False) for span in spans]


@given(st.integers(0, 15), st.integers(1, 16), st.integers(1, 20), st.integers(1, 20), st.booleans())
def test_each_step_gets_its_own_whole_answers_from_the_scheduled_weights(
    models, job, lag, segments, longest, steps, ends
):
    keys = [f"rollout.max_lag={lag}", f"rollout.segments={min(segments, lag + 1)}", f"rollout.max_new_tokens={longest}"]
    keys += ["division=open", "bench.prompt_tokens=1", "bench.spread=1.5", "selection.candidates=4"]
    config = load_config("tiny", keys)
    environment, order = (
        FixedEnvironment(config, models()),
        ProblemOrder([Problem(str(number), "", "") for number in range(7)], seed=0, per_step=2),
    )
    rig, size = Rig(config, Counting(), environment, job), math.ceil(longest / config.rollout.segments)
    rig.rounds.last_step, generated, trained = steps if ends else None, 0, 0
    for step in range(1, steps + 1):
        groups = rig.rounds.groups(step, order)
        assert [group.problem for group in groups] == order.problems(step)
        for group in groups:
            assert (len(group.candidates), group.weights_version) == (4, max(0, step - 1 - lag))
            for number, answer in enumerate(one.completion for one in group.candidates):
                length = environment.max_new_tokens(group.problem, derive_seed(0, step, group.draw, number))
                assert answer.token_ids == list(range(length))
                assert answer.logprobs == [-max(0, step - 1 - lag + place // size) for place in range(length)]
                assert answer.logprobs == [-version for version, count in answer.versions for _ in range(count)]
                trained += length
        rig.rounds.finish()
        assert {draft.step for draft in rig.rounds.drafts} <= set(range(step + 1, step + lag + 1))
        generated += rig.rounds.tail.tokens
        rig.sampler.load_weights([], step)
    assert (generated == trained) == (ends or lag == 0)
