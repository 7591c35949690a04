"""A step's rounds on one rank, over an engine whose completions are scripted."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import load_config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.loop import assign_advantages, select_samples
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Problem, Request, Status, Verdict
from reasoning_grpo.rollout.engine import checked_completions
from reasoning_grpo.rollout.environment import VerifiedEnvironment, open_reward_function
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.rollout.worker import RolloutWorker
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment
from reasoning_grpo.training.fsdp.packing import pack_samples
from tests.miniature import CHARACTERS, EOS, SPECIAL, VOCABULARY

PROBLEM = Problem("id", "3+4?", "7")


def ids(text):
    return [len(SPECIAL) + CHARACTERS.index(character) for character in text]


class ScriptedEngine:
    def __init__(self, script):
        self.script, self.calls = iter(script), []

    def generate(self, requests):
        self.calls.append(requests)
        lines = [next(self.script) for _ in requests]
        completions = [[*ids(line), EOS] if isinstance(line, str) else line for line in lines]
        return [Completion(tokens, [-1.0] * len(tokens), finished=tokens[-1] == EOS) for tokens in completions]


class Rig:
    def __init__(self, config, engine, environment, job):
        self.config, self.engine = config, engine
        self.worker = RolloutWorker(config, engine, environment, torch.float32, VOCABULARY)
        self.rollouts = RolloutManager(config, job, Layout(1), environment, self.worker, weight_sync=None)

    def groups(self, step, order):
        """Run the part of `train_step` that comes before the update."""
        self.rollouts.compute_rewards(shard := self.rollouts.generate(step, order))
        self.rollouts.gather(shard)
        groups = self.rollouts.take_groups(step)
        for group in groups:
            select_samples(group, self.config.selection)
            assign_advantages(group, self.config.loss)
        return groups

    def sample(self, step, problems):
        return self.groups(step, SimpleNamespace(problems=lambda _: problems))


@pytest.fixture
def make_rig(benchmark_file, models, job):
    def make(script, *overrides, **changes):
        settings = {"group_size": 2, "candidates": 2, "min_candidates": "null", "seed": 1} | changes
        overrides += tuple(f"{'' if key == 'seed' else 'selection.'}{key}={value}" for key, value in settings.items())
        config = load_config(str(benchmark_file), overrides)
        environment = VerifiedEnvironment(config, Tokens(models(), config), reward_function)
        return Rig(config, ScriptedEngine(script), environment, job)

    with open_reward_function(load_config(str(benchmark_file))) as reward_function:
        yield make


def chosen(group):
    return [sample.id.candidate for sample in group.selected]


def advantages(group):
    return [sample.advantage for sample in group.selected]


def test_two_draws_of_one_problem_are_two_groups(make_rig):
    groups = make_rig("0077", bounds="null").sample(1, [PROBLEM, PROBLEM])
    assert [(group.rewards, advantages(group)) for group in groups] == [([0, 0], [0, 0]), ([1, 1], [0, 0])]


def test_each_group_holds_the_completions_of_its_own_prompt(make_rig):
    rig = make_rig("7272")
    groups = rig.sample(1, [PROBLEM, Problem("other", "1+1?", "2")])
    assert [request.prompt_ids for request in rig.engine.calls[0]] == [
        sample.prompt_ids for group in groups for sample in group.samples
    ]
    assert [group.rewards for group in groups] == [[1, 0], [0, 1]]


def test_only_problems_without_a_subset_are_topped_up(make_rig):
    rig = make_rig("70" + "00" + "00" + "07" + "00" + "0", candidates=5, min_candidates=2)
    groups = rig.sample(1, [PROBLEM] * 3)
    assert list(map(len, rig.engine.calls)) == [6, 4, 1]
    assert [(len(group.samples), chosen(group), group.rescued) for group in groups] == [
        (2, [0, 1], False),
        (4, [0, 3], True),
        (5, [], False),
    ]
    assert advantages(groups[1]) == pytest.approx([-(0.5**0.5), 0.5**0.5])  # over the chosen two alone


def test_a_truncated_completion_is_wrong(make_rig):
    (group,) = make_rig([ids("777707"), "7"]).sample(1, [PROBLEM])
    assert [candidate.verdict for candidate in group.samples] == [Verdict.TRUNCATED, Verdict.CORRECT]


def test_odd_ids_reach_the_loss_unchanged(make_rig):
    odd = [*ids("ab"), VOCABULARY - 1, *ids("7"), EOS]  # "ab" is one token; the last id has no text
    (group,) = make_rig([odd, "1"]).sample(1, [PROBLEM])
    assert (group.samples[0].text, group.rewards) == ("ab7", [1, 0])
    pack = pack_samples([sample for sample in group.selected if sample.advantage > 0])
    assert pack.targets[pack.places].tolist() == odd


def test_seeds_differ_across_runs_steps_draws_and_candidates(make_rig):
    def seeds(run, step):
        rig = make_rig("0" * 12, seed=run, candidates=4, min_candidates=2)
        rig.sample(step, [PROBLEM] * 3)
        return [request.seed for call in rig.engine.calls for request in call]

    assert len({seed for run in (1, 2) for step in (1, 2) for seed in seeds(run, step)}) == 48
    assert seeds(1, 1) == seeds(1, 1)


def test_segments_are_joined_and_only_a_completion_that_has_ended_is_graded(make_rig):
    """At most 5 tokens, in segments of 2, 2 and 1. Later steps have no problems."""
    first = [[*ids("7"), EOS], [EOS], ids("17"), ids("ab"), ids("77")]  # a stop at the edge, and one at once
    second = [[EOS], ids("c7"), ids("77")]  # a stop just past the edge
    third = [[EOS], ids("7")]  # a stop in the very last place, and a truncated completion
    schedule = ["rollout.max_new_tokens=5", "rollout.segments=3", "rollout.max_lag=2"]
    rig = make_rig([*first, *second, *third], *schedule, candidates=5)
    (group,) = rig.groups(1, SimpleNamespace(problems=lambda step: [PROBLEM] if step == 1 else []))
    assert [(sample.text, sample.verdict) for sample in group.samples] == [
        ("7", Verdict.CORRECT),
        ("", Verdict.WRONG),
        ("17", Verdict.WRONG),
        ("abc7", Verdict.CORRECT),
        ("77777", Verdict.TRUNCATED),
    ]
    assert [len(sample.completion.logprobs) for sample in group.samples] == [2, 1, 3, 5, 5]
    assert [[request.max_new_tokens for request in call] for call in rig.engine.calls] == [[2] * 5, [2] * 3, [1] * 2]
    assert [request.prompt_ids for request in rig.engine.calls[2]] == [
        group.samples[0].prompt_ids + ids(text) for text in ("abc7", "7777")
    ]
    assert [request.seed for request in rig.engine.calls[0]] == [derive_seed(1, 1, 0, number) for number in range(5)]
    assert len({request.seed for call in rig.engine.calls for request in call}) == 10


class Counting:
    """Each token is its place in the completion, and each log-prob is minus the version that the engine holds."""

    version = 0

    def load_weights(self, weights):
        self.version += 1

    def generate(self, requests):
        assert requests
        spans = [
            range(len(asked.prompt_ids) - 1, len(asked.prompt_ids) - 1 + asked.max_new_tokens) for asked in requests
        ]
        return [Completion(list(span), [-self.version] * len(span), finished=False) for span in spans]


@pytest.mark.slow
@given(st.integers(0, 15), st.integers(1, 16), st.integers(1, 20), st.integers(1, 20))
def test_each_step_gets_its_own_whole_completions_from_the_scheduled_weights(
    models, job, lag, segments, longest, steps
):
    keys = [f"rollout.max_lag={lag}", f"rollout.segments={min(segments, lag + 1)}", f"rollout.max_new_tokens={longest}"]
    keys += ["division=open", "bench.prompt_tokens=1", "bench.spread=1.5", "selection.candidates=4"]
    config = load_config("tiny", keys)
    environment, order = (
        FixedEnvironment(config, models()),
        ProblemOrder([Problem(str(number), "", "") for number in range(7)], seed=0, per_step=2),
    )
    rig, size = Rig(config, Counting(), environment, job), math.ceil(longest / config.rollout.segments)
    generated, trained = 0, 0
    for step in range(1, steps + 1):
        rig.rollouts.start_step()
        groups = rig.groups(step, order)
        assert [group.problem for group in groups] == order.problems(step)
        for number, group in enumerate(groups):
            assert [sample.id for sample in group.samples] == [(step, number, candidate) for candidate in range(4)]
            for sample in group.samples:
                length, logprobs = environment.max_new_tokens(sample), sample.completion.logprobs
                assert (sample.status, sample.completion.token_ids) == (Status.GRADED, list(range(length)))
                assert logprobs == [-max(0, step - 1 - lag + place // size) for place in range(length)]
                assert logprobs == [-version for version, count in sample.weight_versions for _ in range(count)]
                trained += length
        assert {key.step for key in rig.rollouts.samples} <= set(range(step + 1, step + lag + 1))
        generated += rig.rollouts.utilization.tokens
        rig.worker.load_weights([], step)
    assert (generated == trained) == (lag == 0)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([], "0 completions for 1 requests"),
        (None, "did not return a list of Completions"),
        ([{"token_ids": [5]}], "did not return a list of Completions"),
        ([Completion([5.5], [-1.0], False)], "did not return a list of Completions"),
        ([Completion([], [], False)], "has 0 tokens"),
        ([Completion([5] * 4, [-1.0] * 4, False)], "has 4 tokens"),
        ([Completion([5, 5], [-1.0] * 2, False)], "as an aborted request does"),
        ([Completion([5, 5], [-1.0] * 2, True)], "ends with no stop token"),
        ([Completion([5, 5, EOS], [-1.0] * 3, False)], "ends with a stop token"),
        ([Completion([EOS, 5, EOS], [-1.0] * 3, True)], "goes on after a stop token"),
        ([Completion([VOCABULARY, EOS], [-1.0] * 2, True)], "outside the vocabulary"),
        ([Completion([-1, EOS], [-1.0] * 2, True)], "outside the vocabulary"),
        ([Completion([5, EOS], [-1.0], True)], "1 log-probs for 2 tokens"),
        ([Completion([5, EOS], [-1.0, None], True)], "missing or not finite"),
        ([Completion([5, EOS], [-1.0, math.nan], True)], "missing or not finite"),
        ([Completion([5, EOS], [-1.0, -math.inf], True)], "missing or not finite"),
        ([Completion([5, EOS], [-1.0, 0.7], True)], "above 0"),
    ],
)
def test_a_completion_that_breaks_the_protocol_stops_the_run(returned, message):
    with pytest.raises(RunFailed, match=message):
        checked_completions([Request([1], 0, 1.0, 3)], returned, [EOS], VOCABULARY)


def test_numpy_values_are_taken_and_a_greedy_completion_needs_no_logprobs():
    requests = [Request([1], 0, 1.0, 3), Request([1], 0, 0.0, 3)]
    returned = [Completion(np.array([5, EOS]), np.array([-1.0, 0.0]), np.True_), Completion([5, 5, 5], None, False)]
    assert checked_completions(requests, returned, [EOS], VOCABULARY) == [
        Completion([5, EOS], [-1.0, 0.0], True),
        Completion([5, 5, 5], [0.0] * 3, False),
    ]
