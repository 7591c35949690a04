"""The sampler, over an engine whose answers are scripted."""

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Problem, Verdict
from reasoning_grpo.rollout.judging import open_judge
from reasoning_grpo.rollout.sampler import Sampler
from reasoning_grpo.rollout.task import VerifiedTask
from reasoning_grpo.runs.phases import PhaseTimer
from reasoning_grpo.training.batching import step_samples
from reasoning_grpo.training.packing import pack_samples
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


@pytest.fixture
def make_sampler(benchmark_file, models):
    def make(answers, **changes):
        settings = {"group_size": 2, "candidates": 2, "min_candidates": "null", "seed": 1} | changes
        overrides = [f"{'' if key == 'seed' else 'selection.'}{key}={value}" for key, value in settings.items()]
        config = load_config(str(benchmark_file), overrides)
        timer = PhaseTimer(torch.device("cpu"))
        return Sampler(config, ScriptedEngine(answers), VerifiedTask(config, Tokens(models(), config), judge), timer)

    with open_judge(load_config(str(benchmark_file))) as judge:
        yield make


def test_two_draws_of_one_problem_are_two_groups(make_sampler):
    groups = make_sampler("0077", bounds="null").sample(1, [(0, PROBLEM), (1, PROBLEM)])
    assert [(group.rewards, group.advantages) for group in groups] == [([0, 0], [0, 0]), ([1, 1], [0, 0])]


def test_each_group_holds_the_answers_to_its_own_prompt(make_sampler):
    sampler = make_sampler("7272")
    groups = sampler.sample(1, [(0, PROBLEM), (1, Problem("other", "1+1?", "2"))])
    assert [request.prompt_ids for request in sampler.engine.calls[0]] == [g.prompt_ids for g in groups for _ in "12"]
    assert [group.rewards for group in groups] == [[1, 0], [0, 1]]


def test_only_problems_without_a_subset_are_topped_up(make_sampler):
    sampler = make_sampler("70" + "00" + "00" + "07" + "00" + "0", candidates=5, min_candidates=2)
    groups = sampler.sample(1, [(draw, PROBLEM) for draw in range(3)])
    assert list(map(len, sampler.engine.calls)) == [6, 4, 1]
    assert [(len(g.candidates), g.chosen, g.rescued) for g in groups] == [
        (2, [0, 1], False),
        (4, [0, 3], True),
        (5, [], False),
    ]
    assert groups[1].advantages == pytest.approx([-(0.5**0.5), 0.5**0.5])  # over the chosen two alone


def test_a_cut_off_answer_is_wrong(make_sampler):
    (group,) = make_sampler([ids("7"), "7"]).sample(1, [(0, PROBLEM)])
    assert [candidate.verdict for candidate in group.candidates] == [Verdict.CUT_OFF, Verdict.CORRECT]


def test_odd_ids_reach_the_loss_unchanged(make_sampler):
    odd = [*ids("ab"), VOCABULARY - 1, *ids("7"), EOS]  # "ab" is one token; the last id has no text
    (group,) = make_sampler([odd, "1"]).sample(1, [(0, PROBLEM)])
    assert (group.candidates[0].text, group.rewards) == ("ab7", [1, 0])
    pack = pack_samples(step_samples([group], True).by_group[0])
    assert pack.targets[pack.advantages > 0].tolist() == odd


def test_seeds_differ_across_runs_steps_draws_and_candidates(make_sampler):
    def seeds(run, step):
        sampler = make_sampler("0" * 12, seed=run, candidates=4, min_candidates=2)
        sampler.sample(step, [(draw, PROBLEM) for draw in range(3)])
        return [request.seed for call in sampler.engine.calls for request in call]

    assert len({seed for run in (1, 2) for step in (1, 2) for seed in seeds(run, step)}) == 48
    assert seeds(1, 1) == seeds(1, 1)
