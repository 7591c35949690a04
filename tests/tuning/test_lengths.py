"""`bench` does about the work of a real run."""

from statistics import fmean

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.tools.bench.lengths import completion_length
from tests.processes import ROOT


@pytest.mark.parametrize("name", ["puzzle", "tiny"])
def test_its_lengths_and_rewards_are_those_of_the_reference_runs(name):
    config = load_config(name)
    logs = map(read_log, (ROOT / f"rcp_logs/{name}/gbs{config.samples_per_step}").glob("*.txt"))
    steps = [event.value for log in logs for event in log.all("tracked_stats")]
    count = config.prompts_per_step * config.selection.candidates
    drawn = [[completion_length(config, "", step * count + at) for at in range(count)] for step in range(50)]
    ours = {
        "completion_length": fmean(map(fmean, drawn)),
        "slot_use": fmean(fmean(lengths) / max(lengths) for lengths in drawn),
        "reward": config.bench.accuracy,
    }
    assert ours == pytest.approx({metric: fmean(step[metric] for step in steps) for metric in ours}, rel=0.1)
