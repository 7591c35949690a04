import random

from reasoning_grpo.config import load_config
from reasoning_grpo.tools.bench.search import Search, Trial

KEY = "system.micro_batch_tokens"


class NoisyTrials:
    """The key's value is the percentage of the time that a step takes. Launches and steps each have their luck."""

    def __init__(self, seed, noise):
        self.random, self.noise = random.Random(seed), noise

    def run(self, changes, seconds_left):
        speed = changes.get(KEY, 100) * self.random.gauss(1, self.noise)
        return Trial(changes, [speed * work * self.random.gauss(1, self.noise) for work in (1, 3, 2)])


def kept(values, noise):
    config = load_config("tiny")
    searches = (Search(config, NoisyTrials(seed, noise), deadline=0) for seed in range(100))
    return [search.best_of({KEY: values}).changes.get(KEY) for search in searches]


def test_a_gain_of_two_percent_is_never_kept():
    assert set(kept([98], noise=0)) == {None}


def test_luck_is_seldom_kept_and_a_real_gain_mostly_is():
    assert kept([99, 101, 102, 103, 104], noise=0.04).count(None) >= 97
    assert kept([101, 70, 99], noise=0.04).count(70) >= 95
