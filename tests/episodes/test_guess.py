"""The `guess` benchmark: its problems, its initial model, and what a run teaches that model."""

import json
import re

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.data.hidden_numbers import hidden_numbers, ranges
from tests.episodes.chat import ENVIRONMENTS
from tests.miniature import read_rows


def test_no_held_out_range_is_trained_on_and_bisection_solves_each():
    assert set(ranges("eval")).isdisjoint([*ranges("train"), *ranges("pretraining")])
    turns = load_config("guess").environment.max_turns
    for split in ("train", "eval"):
        for question, answer in hidden_numbers(split):
            _, low, high = map(int, re.findall(r"\d+", question))
            assert low <= int(answer) <= high < low + 2**turns - 1


@pytest.mark.slow
def test_a_seeded_run_reaches_the_target_by_reading_the_replies(quick_cli, tmp_path):
    def accuracy(name, *settings):
        settings += ("system.engine=transformers", "division=open", f"output_dir={tmp_path / name}")
        status, out, err = quick_cli("evaluate", "guess", *settings, "--json")
        assert status == 0, err
        return json.loads(out.splitlines()[-1])["accuracy"]

    run, model = tmp_path / "run", tmp_path / "model"
    settings = ["seed=1", "system.engine=transformers", "system.checkpoint_last=true", f"output_dir={run}"]
    status, out, _ = quick_cli("run", "guess", *settings)
    assert (status, "Check: PASSED" in out) == (0, True), out
    steps, initial = read_rows(run / "metrics.jsonl"), accuracy("initial")
    assert steps[-1]["eval_accuracy"] >= initial + 0.4
    assert min(step["turns"] for step in steps) >= 3
    episodes = [row["turns"] for row in read_rows(max((run / "evals").iterdir()))]
    assert {len(turns) for turns in episodes} == {1, 2, 3, 4, 5}
    assert len({turn["tokens"] for turns in episodes for turn in turns}) > 1

    assert quick_cli("export", run, model)[0] == 0
    assert accuracy("shuffled", f"model.name={model}", f"environment.name={ENVIRONMENTS}:Shuffled") < initial + 0.05
