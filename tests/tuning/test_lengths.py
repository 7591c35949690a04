"""`bench` does about the work of a real run."""

from statistics import fmean

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.bench.lengths import completion_length, require_possible_lengths
from tests.processes import ROOT


@pytest.mark.parametrize("name", ["puzzle", "tiny", "guess"])
def test_its_lengths_and_rewards_are_those_of_the_reference_runs(name):
    config = load_config(name)
    logs = map(read_log, (ROOT / f"rcp_logs/{name}/gbs{config.samples_per_step}").glob("*.txt"))
    steps = [event.value for log in logs for event in log.all("tracked_stats")]
    count = config.prompts_per_step * config.selection.candidates
    replies = (config.bench.turns - 1) * config.bench.reply_tokens
    drawn = [[completion_length(config, "", step * count + at) - replies for at in range(count)] for step in range(50)]
    ours = {
        "completion_length": fmean(map(fmean, drawn)),
        "slot_use": fmean(fmean(lengths) / max(lengths) for lengths in drawn),
        "reward": config.bench.accuracy,
    }
    assert ours == pytest.approx({metric: fmean(step[metric] for step in steps) for metric in ours}, rel=0.1)


def test_a_shorter_limit_cuts_a_benchmarks_own_lengths_and_refuses_the_users():
    shorter = ["division=open", "rollout.max_new_tokens=16"]
    require_possible_lengths(config := load_config("puzzle", shorter))
    assert completion_length(config, "", seed=0) == 16
    with pytest.raises(BadInput, match="median_tokens"):
        require_possible_lengths(load_config("puzzle", [*shorter, "bench.median_tokens=99"]))
