import itertools
import json

import pytest
from scipy.stats import binomtest

from reasoning_grpo.commands.evaluate import wilson_interval
from tests.miniature import read_rows, write_rows
from tests.processes import command


def verdicts(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.slow
def test_grade_prints_a_verdict_for_each_row_in_order(cli, tmp_path):
    rows = [
        {"answer": 7, "completion": r"\boxed{7} in 2 steps"},
        {"answer": "so #### 2", "completion": r"\boxed{7} in 2 steps", "extract": "last_number"},
        {"answer": "2x", "completion": r"\boxed{x+x}"},
        {"answer": "7", "completion": None},
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    status, out, err = cli("grade", file)
    assert (status, verdicts(out)) == (0, [{"correct": value} for value in (True, True, True, False)])
    assert "3 correct, 1 wrong, 0 timeout, 0 fault" in err
    assert [row["correct"] for row in verdicts(cli("grade", file, "--extract", "boxed")[1])] == [
        True,
        False,
        True,
        False,
    ]


def test_grade_reads_a_spreadsheet(cli, tmp_path):
    (tmp_path / "a.csv").write_bytes('\ufeffAnswer,Completion\r\n"1,250",é 1250\r\n\r\n007,7\r\n'.encode())
    assert verdicts(cli("grade", tmp_path / "a.csv", "--extract", "last_number")[1]) == [{"correct": True}] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"completion": "1"}, "line 2: answer is missing"),
        ({"answer": "1"}, "line 2: completion is missing"),
        ({"answer": "1", "completion": "1", "extract": "first"}, "line 2: extract must be"),
    ],
)
def test_a_bad_row_stops_grade_before_any_output(cli, tmp_path, row, message):
    status, out, err = cli("grade", write_rows(tmp_path / "a.jsonl", [{"answer": "1", "completion": "1"}, row]))
    assert (status, out, message in err) == (2, "", True)


@pytest.mark.parametrize(("correct", "total"), [(0, 8), (8, 8), (77, 128)])
def test_the_interval_is_wilsons(correct, total):
    assert wilson_interval(correct, total) == pytest.approx(
        binomtest(correct, total).proportion_ci(method="wilson"), abs=1e-6
    )


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_evaluate_scores_the_model_that_it_is_given(benchmark_file, models, tmp_path):
    import torch

    from tests import miniature, plain

    # A model that says 7 and stops, for questions of which a third have that answer.
    model, folder = (plain.load(models("qwen3_untied")), miniature.save_model("qwen3_untied", tmp_path / "model"))
    seven = len(miniature.SPECIAL) + 7
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(float("norm" in name))
        model.model.embed_tokens.weight[miniature.END_TURN, 0] = model.lm_head.weight[seven, 0] = 1
        model.model.embed_tokens.weight[seven, 1] = model.lm_head.weight[miniature.EOS, 1] = 1
    model.save_pretrained(folder)
    problems = write_rows(tmp_path / "eval.jsonl", [{"question": f"{n}=", "answer": 7 + n % 3} for n in range(9)])

    arguments = [f"model.name={folder}", f"data.eval={problems}", f"output_dir={tmp_path / 'out'}", "--json"]
    process = command("evaluate", benchmark_file, *arguments)
    assert process.returncode == 0, process.stderr
    summary = json.loads(process.stdout)
    assert (summary["accuracy"], summary["interval_95"]) == (3 / 9, list(wilson_interval(3, 9)))
    assert {row["completion"] for row in read_rows(tmp_path / "out" / "evals" / "step_000000.jsonl")} == {"7"}


def test_evaluate_can_sample(quick_cli, benchmark_file, tmp_path):
    status, out, err = quick_cli("evaluate", benchmark_file, "--samples=48", "--json", f"output_dir={tmp_path}")
    assert status == 0, err
    result, by_problem = json.loads(out), {}
    for row in read_rows(tmp_path / "evals/step_000000.jsonl"):
        by_problem.setdefault(row["id"], []).append(row["correct"])
    assert list(map(len, by_problem.values())) == [48] * 13
    assert list(result["pass_at_k"]) == ["1", "2", "4", "8", "16", "32", "48"]
    assert 0 < result["avg_at_k"] == pytest.approx(sum(map(sum, by_problem.values())) / 13 / 48)
    assert result["pass_at_k"]["1"] == pytest.approx(result["avg_at_k"])
    assert result["pass_at_k"]["48"] == pytest.approx(sum(map(any, by_problem.values())) / 13)
    pairs = [any(pair) for correct in by_problem.values() for pair in itertools.combinations(correct, 2)]
    assert result["pass_at_k"]["2"] == pytest.approx(sum(pairs) / len(pairs))
    assert "pass@2 " in quick_cli("evaluate", benchmark_file, "--samples=2")[1]
