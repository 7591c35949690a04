"""The `puzzle` benchmark: its problems, its initial model, and what a run teaches that model."""

import json
import re
from statistics import fmean, median

import pytest

from reasoning_grpo.data.puzzles import DIFFICULTIES, OPERATORS, all_puzzles, puzzles
from tests.miniature import read_rows

pytestmark = pytest.mark.slow

EQUATION = re.compile(r"(-?\d+) ([-+×]) (\d+) = (-?\d+)")


def test_each_problem_has_one_solution_and_none_is_in_two_splits():
    left_sides = {}
    for split in ("train", "eval"):
        for question, answer in puzzles(split):
            highest, left_side = re.fullmatch(r"Find n from 1 to (\d+) so that (.*) = 0\.", question).groups()
            solutions = [n for n in range(1, int(highest) + 1) if eval(left_side.replace("×", "*"), {"n": n}) == 0]
            assert solutions == [int(answer)]
            assert left_sides.setdefault(left_side, split) == split
    pretraining = (puzzle.question for difficulty in DIFFICULTIES for puzzle in all_puzzles("pretraining", *difficulty))
    assert left_sides.keys().isdisjoint(
        question.partition("that ")[2].removesuffix(" = 0.") for question in pretraining
    )


def test_a_seeded_run_reaches_the_target_by_reasoning_longer(quick_cli, tmp_path):
    def accuracy(*settings):
        status, out, err = quick_cli("evaluate", "puzzle", "system.engine=transformers", *settings, "--json")
        assert status == 0, err
        return json.loads(out.splitlines()[-1])["accuracy"]

    run, model = tmp_path / "run", tmp_path / "model"
    settings = ["seed=1", "system.engine=transformers", "system.checkpoint_last=true", f"output_dir={run}"]
    status, out, _ = quick_cli("run", "puzzle", *settings)
    assert (status, "Check: PASSED" in out) == (0, True), out
    steps, initial = read_rows(run / "metrics.jsonl"), accuracy(f"output_dir={tmp_path / 'initial'}")
    assert steps[-1]["eval_accuracy"] >= initial + 0.4
    assert steps[-1]["completion_length"] >= 2 * steps[0]["completion_length"]
    lengths = [length for path in (run / "rollouts").iterdir() for row in read_rows(path) for length in row["lengths"]]
    assert max(lengths) >= 8 * median(lengths)

    equations = [
        found for row in read_rows(max((run / "evals").iterdir())) for found in EQUATION.findall(row["completion"])
    ]
    assert (
        fmean(OPERATORS[sign](int(left), int(right)) == int(result) for left, sign, right, result in equations) > 0.98
    )

    assert quick_cli("export", run, model)[0] == 0
    typical = f"rollout.max_new_tokens={round(steps[0]['completion_length'])}"
    assert accuracy(f"model.name={model}", typical, f"output_dir={tmp_path / 'short'}") < initial + 0.05
