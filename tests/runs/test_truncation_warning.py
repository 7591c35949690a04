"""The early warning of a run that truncates too much to reach its target."""

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.output.learning_watch import FIRST_STEPS, truncates_too_much
from reasoning_grpo.output.log import read_log
from tests.processes import ROOT


@pytest.mark.parametrize(
    ("benchmark", "settings", "finished", "count", "warns"),
    [
        ("qwen3_30b", [], 1024, 2048, True),
        ("qwen3_30b", [], 1220, 2048, False),  # within chance of the target
        ("puzzle", [], 108, 128, False),
        ("puzzle", ["eval.target=1"], 3 * 117, 3 * 128, False),
        ("puzzle", [], 40, 128, True),
        ("tiny", [], 0, 64, True),
    ],
)
def test_the_finished_share_is_compared_with_the_target(benchmark, settings, finished, count, warns):
    assert truncates_too_much(finished, count, load_config(benchmark, ["division=open", *settings])) == warns


def test_no_reference_run_of_tiny_would_be_warned():
    config, logs = load_config("tiny"), list(map(read_log, ROOT.glob("rcp_logs/tiny/*/result_*.txt")))
    assert len(logs) > 40
    for log in logs:
        finished = count = 0
        for event in log.all("tracked_stats")[:FIRST_STEPS]:
            count += event.value["candidates"]
            finished += event.value["candidates"] - event.value["cut_off"]
            assert not truncates_too_much(finished, count, config), log.path


@pytest.mark.parametrize(("tokens", "warnings"), [(1, 1), (6, 0)])
def test_a_run_says_it_once(quick_cli, benchmark_file, tmp_path, tokens, warnings):
    settings = [f"rollout.max_new_tokens={tokens}", "max_steps=2", f"output_dir={tmp_path}"]
    status, _, err = quick_cli("run", benchmark_file, *settings)
    assert (status, err.count("out of reach")) == (1, warnings), err
