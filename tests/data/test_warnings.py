"""Problems that could never be answered as their reference says: options left out, and rounded answers."""

from fractions import Fraction

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data.golds import rounded_fraction
from reasoning_grpo.data.sources import read_problems
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.inputs import ready_data
from tests.miniature import write_rows
from tests.processes import ROOT

FILES = ROOT / "tests/cases/files"


def questions(path, column=None):
    return [
        problem.question for problem in read_problems(str(path), DataConfig(train=str(path), question_column=column))
    ]


def test_the_warning_names_the_column_and_its_advice_works(capsys):
    path = FILES / "options_in_a_column.jsonl"
    assert questions(path)[0] == "Which of these numbers is prime?"
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'options'" in warning
    advised = warning.partition("data.question_column=")[2]
    assert questions(path, advised)[0] == "Which of these numbers is prime?\nA) 21\nB) 27\nC) 29\nD) 33"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["4", "5", "6"]},
        {"choices": "['4', '5', '6']"},
        {"Options": {"A": "4", "B": "5", "C": "6"}},
        {"choices": {"text": ["4", "5", "6"], "label": ["A", "B", "C"]}},
        {"A": "4", "B": "5", "C": "6"},
        {"option_a": "4", "option_b": "5", "option_c": "6"},
    ],
)
def test_each_layout_of_options(tmp_path, capsys, options):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "Which is odd?", "answer": "B"} | options])
    questions(path)
    advised = capsys.readouterr().err.strip().partition("data.question_column=")[2]
    assert questions(path, advised) == ["Which is odd?\n(A) 4\n(B) 5\n(C) 6"]


def test_a_question_that_repeats_its_options_gets_no_warning(tmp_path, capsys):
    row = {"question": "Which is odd? (A) 4 (B) 5", "options": ["A) 4", "B) 5"], "answer": "B"}
    assert (questions(write_rows(tmp_path / "rows.jsonl", [row])), capsys.readouterr().err) == ([row["question"]], "")


def test_an_index_is_refused_as_an_answer(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "Which is odd?", "choices": ["4", "5"], "answer": 1}])
    with pytest.raises(BadInput, match="index"):
        questions(path, "question+choices")


def test_rounded_answers_are_counted(benchmark_file, models, capsys):
    settings = [f"data.train={FILES / 'rounded_repeating_golds.jsonl'}", "data.eval=null", "data.holdout=1"]
    ready_data(load_config(str(benchmark_file), [*settings, "data.max_prompt_tokens=100"]), models(), afresh=True)
    assert "2 of 4 reference answers" in capsys.readouterr().err
    ready_data(load_config(str(benchmark_file)), models(), afresh=True)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("gold", "fraction"),
    [
        *(("0.8333333333", "5/6"), ("-0.6667", "-2/3"), ("0.142857", "1/7"), ("0.30000000000000004", "3/10")),
        *((exact, None) for exact in ("4.5", "0.375", "0.0625", "0.33", "3.14159", "2.5000", "0.00001", "1/3")),
    ],
)
def test_only_a_simple_fraction_counts_as_rounded(gold, fraction):
    assert rounded_fraction(gold) == (fraction and Fraction(fraction))


@pytest.mark.parametrize(
    ("model", "question", "warns"),
    [
        ("guess", "Game {}. Find the number from 2 to 40.", False),
        ("puzzle", "Find n from 1 to 6 so that n - {} = 0.", False),  # only its full stop is unknown
        ("guess", "Game {}. Drop an egg.", True),
    ],
)
def test_words_that_the_tokenizer_lacks(tmp_path, capsys, model, question, warns):
    rows = [{"question": question.format(number), "answer": str(number)} for number in range(1, 5)]
    data = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "data.eval=null", "data.holdout=1"]
    ready_data(load_config(model, ["division=open", *data]), ROOT / "configs/models/reasoning-grpo" / model)
    assert ("tokenizer lacks" in capsys.readouterr().err) == warns
