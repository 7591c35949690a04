"""Problem files, models and rewards as other projects publish them."""

import csv
import gzip
import json
import shutil

import pytest

from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data.sources import read_problems
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import context_length
from tests import comparing
from tests.miniature import write_rows
from tests.processes import ROOT

FILES = ROOT / "tests/cases/files"
EATEN = "gold answer has a control character, as from a lost backslash"


def golds(path):
    return [problem.fault or problem.answer for problem in read_problems(str(path), DataConfig(train="any"))]


def test_a_gold_that_is_a_list_in_text_is_its_member():
    assert golds(FILES / "gold_is_a_list_in_text.jsonl") == ["42", "132", "117", "84"]


@pytest.mark.parametrize("written", [json.dumps, repr, lambda members: repr(members).replace("', '", "' '")])
def test_lists_mean_the_same_in_every_format(tmp_path, written):
    lists = [["279"], [r"\frac{1}{2}"], ["[1, 2]"], ["1", "2"], []]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], *(["q", written(members)] for members in lists)])
    real = write_rows(tmp_path / "a.jsonl", [{"question": "q", "answer": members} for members in lists])
    expected = ["279", r"\frac{1}{2}", "[1, 2]", "several listed answers", "missing answer"]
    assert golds(tmp_path / "a.csv") == golds(real) == expected


def test_an_interval_stays_and_a_lost_backslash_is_dropped(tmp_path):
    assert golds(FILES / "gold_with_eaten_backslash.jsonl") == [EATEN, EATEN, "17", "13"]
    answers = [
        "[1, 2]",
        "[279]",
        r"['\sqrt{2}']",
        "\t17\n",
        "Add\tthem.\n#### 5",
        "\\left(1\right)",
        "\beta",
        "x\neq 1",
    ]
    rows = write_rows(tmp_path / "a.jsonl", [{"question": "q", "answer": answer} for answer in answers])
    assert golds(rows) == ["[1, 2]", "279", r"\sqrt{2}", "17", "5", EATEN, EATEN, EATEN]


def test_messages_are_the_prompt_unless_there_is_a_question(tmp_path):
    row = {"messages": [{"role": "user", "content": "6 times 7?"}], "ground_truth": "42"}
    for extra, question in (({}, "6 times 7?"), ({"problem": "Other?"}, "Other?")):
        (problem,) = read_problems(str(write_rows(tmp_path / "a.jsonl", [row | extra])), DataConfig(train="any"))
        assert (problem.question, problem.answer) == (question, "42")


def test_endless_blank_lines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.data.text_tables.MAX_BLANK_LINES", 1000)
    row = b'{"question": "q", "answer": "1"}\n'
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((row + b"\n") * 2000))
    assert len(golds(tmp_path / "a.jsonl.gz")) == 2000
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(row + b"\n" * 2000))
    with pytest.raises(BadInput, match="blank lines"):
        golds(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize(("instructed", "warns"), [(15, True), (5, False)])
def test_prepare_warns_of_a_format_instruction_in_most_questions(cli, benchmark_file, tmp_path, instructed, warns):
    questions = [f"{n}? End with Answer: 5" if n < instructed else f"{n}?" for n in range(20)]
    rows = [{"question": question, "answer": "7"} for question in questions]
    status, _, err = cli("prepare", benchmark_file, f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}")
    assert (status, "15 of 20 questions carry a format instruction" in err) == (0, warns), err


def with_settings(model, folder, settings):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | settings))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("case", json.loads((FILES / "config_leftovers.json").read_text()), ids=str)
def test_a_setting_that_says_how_to_run_a_model_changes_nothing(quick_cli, benchmark_file, models, tmp_path, case):
    model = models(case["miniature"])
    for name, folder in (("plain", model), ("left", with_settings(model, tmp_path / "model", case["add_to_config"]))):
        settings = [f"model.name={folder}", "max_steps=1", f"output_dir={tmp_path / name}"]
        assert quick_cli("run", benchmark_file, *settings)[0] == 1
    assert comparing.records(tmp_path / "left") == comparing.records(tmp_path / "plain")
    assert quick_cli("evaluate", benchmark_file, f"model.name={tmp_path / 'model'}")[0] == 0


def test_the_context_follows_yarn(quick_cli, benchmark_file, models, tmp_path):
    case = json.loads((FILES / "yarn_context.json").read_text())
    model = with_settings(models(case["miniature"]), tmp_path / "model", case["add_to_config"])
    settings = [f"model.name={model}", "max_steps=1", f"output_dir={tmp_path / 'run'}"]
    assert "holds 160 tokens" in quick_cli("run", benchmark_file, *settings, "rollout.max_new_tokens=100")[2]
    assert quick_cli("run", benchmark_file, *settings)[0] == 1
    assert context_length(ROOT / "configs/models/deepseek-ai/DeepSeek-V3-Base") == 163840  # scaled already


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "status", "message"),
    [("batched", 2, "failed on all"), ("silent", 1, "every group of step 1 was filtered out")],
)
def test_another_frameworks_reward_is_met_in_the_first_step(
    quick_cli, benchmark_file, tmp_path, reward, status, message
):
    settings = [f"verifier.reward=tests.cases.files.foreign_rewards:{reward}", "max_steps=2", f"output_dir={tmp_path}"]
    result, out, err = quick_cli("run", benchmark_file, *settings)
    assert (result, message in err, "completion: str, problem: dict" in err) == (status, True, True), err
    assert ("step   1/2" in out) == (status == 1)


@pytest.mark.parametrize("key", ["model.name", "data.train"])
def test_the_home_of_a_user_who_does_not_exist_is_a_wrong_path(cli, benchmark_file, key):
    status, _, err = cli("prepare", benchmark_file, f"{key}=~no_such_user/m")
    assert (status, "~no_such_user/m" in err) == (2, True), err
