import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.config import load_config
from reasoning_grpo.config.closed import closed_division_violations
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.data.word_problems import word_problems
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.inputs import ready_data
from reasoning_grpo.records import Problem
from reasoning_grpo.verifier.workers import KillablePool
from tests.miniature import write_rows


@pytest.fixture
def prepare(benchmark_file, models, tmp_path):
    def prepared(pairs, *overrides):
        rows = [{"problem": question, "expected_answer": answer} for question, answer in pairs]
        train = write_rows(tmp_path / "train.jsonl", rows)
        config = load_config(str(benchmark_file), [f"data.train={train}", "verifier.extract=boxed", *overrides])
        return ready_data(config, models())

    return prepared


def test_dropped_rows_are_counted_by_cause(prepare):
    data = prepare(
        [
            *[("a b", "1,250"), ("A  b", "1250"), ("a b", "1250.0")],
            *[("b", "1"), ("b", "2"), ("c", None), ("", "1"), ("1" * 99, "1")],
            *[("a", r"\frac{1}{"), ("ac", r"\dfrac{9}{7}"), ("cc", "007"), ("ca", "It is what it was before")],
        ]
    )
    assert data.manifest()["dropped"]["train"] == {
        "duplicate": 3,
        "conflicting answers": 1,
        "missing answer": 1,
        "missing question": 1,
        "over-long prompt": 1,
        "gold answer fails against itself": 1,
        "gold answer is a sentence or a proof": 1,
    }
    assert sorted(problem.answer for problem in data.load("train")) == ["007", "1250", r"\dfrac{9}{7}"]


def test_preparing_needs_no_algebra(prepare, monkeypatch):
    monkeypatch.setattr(KillablePool, "results", lambda *_: 1 / 0)
    golds = [r"9^{9^{9^9}}", r"\frac{dy}{dx}=2x", r"\{x | x<1\}", "3 (apples)"]
    assert sorted(problem.answer for problem in prepare(zip("abc1", golds, strict=True)).load("train")) == sorted(golds)


def test_the_split_is_by_problem_whatever_the_seed_or_row_order(prepare):
    rows = [(f"{number}?", str(number)) for number in range(50)] * 3
    first = prepare(rows, "data.eval=null", "data.holdout=10", "seed=1")
    second = prepare(rows[::-1], "data.eval=null", "data.holdout=10", "seed=2")
    train, held_out = first.load("train"), first.load("eval")
    assert (len(train), len(held_out), len({problem.question for problem in train + held_out})) == (40, 10, 50)
    assert first.folder != second.folder
    assert first.manifest() == second.manifest()


def test_twins_that_differ_in_spacing_are_one_problem(prepare):
    rows = [(form.format(number), "7") for number in range(20) for form in ("{}+1=?", "{} + 1 = ?", r"{}\,+1=?")]
    rows += [("a+b", "a+1"), ("a + b", "a + 1"), ("a+c", "1"), ("a + c", "2"), ("1 2", "3"), ("12", "4")]
    data = prepare(rows, "data.eval=null", "data.holdout=10")
    assert (len(data.load("train")), len(data.load("eval"))) == (13, 10)
    assert data.manifest()["dropped"]["train"] == {"duplicate": 42, "conflicting answers": 1}
    assert prepare(rows[::-1], "data.eval=null", "data.holdout=10").manifest() == data.manifest()


def test_the_hash_follows_the_problems_and_not_their_formatting(prepare):
    def sha256(question, answer):
        return prepare([(question, answer)]).manifest()["train"]["sha256"]

    assert sha256("a", "1250") == sha256(" a ", "1,250") == sha256("a", 1250) == sha256("a", 1250.0)
    assert len({sha256("a", "1250"), sha256("a", "1251"), sha256("b", "1250"), sha256("a", "01250")}) == 4


@pytest.mark.parametrize(
    ("pairs", "overrides", "message"),
    [
        ([("a", "1"), ("0+1? ", "3")], [], r"overlap in 1 problems, such as '0\+1\?'"),
        ([("a", "1"), ("0 + 1 ?", "3")], [], r"overlap in 1 problems, such as '0 \+ 1 \?'"),
        ([("a", "")], [], "no usable problem. Dropped: 1 missing answer"),
        ([("a", "1")], ["data.eval=null"], "leaves none"),
        ([("a", "1")], ["rollout.max_new_tokens=1000"], "the model holds 1024"),
    ],
)
def test_unusable_data_is_refused(prepare, pairs, overrides, message):
    with pytest.raises(BadInput, match=message):
        prepare(pairs, *overrides)


def test_prepare_then_verify_then_tamper(cli, benchmark_file, tmp_path, monkeypatch):
    monkeypatch.setenv("REASONING_GRPO_DATA", str(tmp_path))
    assert cli("verify-data", benchmark_file)[0] == 1
    status, out, _ = cli("prepare", benchmark_file)
    assert status == 0
    assert re.search(r"eval: 13 problems; rows dropped: none; SHA-256 \w{64}", out)
    assert cli("verify-data", benchmark_file)[0] == 0

    (stored,) = tmp_path.glob("*/eval.jsonl")
    stored.write_text(stored.read_text().replace('"answer": "7"', '"answer": "8"', 1))
    assert cli("verify-data", benchmark_file)[0] == 1
    status, _, err = cli("run", benchmark_file, f"output_dir={tmp_path / 'run'}")
    assert (status, "changed after they were prepared" in err) == (2, True)
    assert cli("prepare", benchmark_file)[0] == cli("verify-data", benchmark_file)[0] == 0


def with_room(config):
    """The miniature tokenizer takes a token for each character."""
    return config.model_copy(
        update={
            "data": config.data.model_copy(update={"max_prompt_tokens": 1023}),
            "rollout": config.rollout.model_copy(update={"max_new_tokens": 1}),
        }
    )


def test_tiny_has_its_pinned_hashes_and_other_data_is_refused(models, tmp_path):
    config = load_config("tiny")
    manifest = ready_data(with_room(config), models()).manifest()
    assert [manifest[split]["sha256"] for split in ("train", "eval")] == [
        config.data.train_sha256,
        config.data.eval_sha256,
    ]
    other = f"data.eval={write_rows(tmp_path / 'a.jsonl', [{'question': 'q', 'answer': 1}])}"
    with pytest.raises(BadInput, match=r"data\.eval: .* but the benchmark pins .*\n.*division=open"):
        ready_data(with_room(load_config("tiny", [other])), models())
    assert len(ready_data(with_room(load_config("tiny", [other, "division=open"])), models()).load("eval")) == 1


def test_without_a_pin_the_source_is_fixed(monkeypatch, tmp_path):
    from reasoning_grpo.config import definitions

    (tmp_path / "benchmarks").mkdir()
    text = definitions.shipped("benchmarks")["tiny"].read_text()
    (tmp_path / "benchmarks" / "tiny.yaml").write_text(re.sub(r".*sha256.*\n", "", text))
    monkeypatch.setattr(definitions, "CONFIGS", tmp_path)
    assert list(closed_division_violations(load_config("tiny", ["division=open", "data.train=a.csv"]))) == [
        "data.train"
    ]


@pytest.mark.shared_data
def test_gsm8k_has_its_pinned_hashes(models, shared_data):
    files = [f"data.train={shared_data}/gsm8k_train.jsonl", f"data.eval={shared_data}/gsm8k_test.jsonl"]
    config = with_room(load_config("gsm8k", files))
    config = config.model_copy(update={"prompt": config.prompt.model_copy(update={"template": "{question}"})})
    manifest = ready_data(config, models()).manifest()
    assert manifest["train"] == {"problems": 7473, "sha256": config.data.train_sha256}
    assert manifest["eval"] == {"problems": 1319, "sha256": config.data.eval_sha256}


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "rows"), [("math500_test.jsonl", 500), ("openmathinstruct2_sample.jsonl", 100), ("svamp.json", 1000)]
)
def test_public_data_sets_load_whole(models, shared_data, name, rows):
    overrides = ["division=open", f"data.train={shared_data / name}", "data.eval=null", "data.holdout=10"]
    manifest = ready_data(with_room(load_config("gsm8k", overrides)), models()).manifest()
    dropped = manifest["dropped"]["train"]
    assert dropped.keys() <= {"over-long prompt", "duplicate", "conflicting answers"}
    assert rows * 0.97 < manifest["train"]["problems"] + 10 == rows - sum(dropped.values())


def test_word_problems_are_right_and_held_out_by_kind_and_operands():
    operations = {"gets": "+", "gives": "-", "boxes": "*", "shares": "/", "lost": "+", "Max": "-"}
    facts = {"train": set(), "eval": set()}
    for split, seen in facts.items():
        for question, answer in word_problems(split):
            (kind,) = operations.keys() & set(question.split())
            a, b = map(int, re.findall(r"\d+", question))
            assert int(answer) == {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[operations[kind]]
            assert int(answer) not in (a, b)
            seen.add((kind, frozenset([a // b if kind == "shares" else a, b])))
    assert len(facts["eval"]) == 128
    assert not facts["train"] & facts["eval"]
    assert {kind for kind, _ in facts["eval"]} == operations.keys()


@given(st.integers(1, 20), st.integers(1, 30), st.integers(0, 99))
def test_each_epoch_draws_every_problem_once(count, per_step, seed):
    problems = [Problem(str(number), "", "") for number in range(count)]
    order = ProblemOrder(problems, seed, per_step)
    drawn = [problem for step in range(1, count + 1) for problem in order.problems(step)]
    assert all(Counter(drawn[start : start + count]) == Counter(problems) for start in range(0, len(drawn), count))
    assert ProblemOrder(problems, seed, per_step).problems(count) == drawn[-per_step:]


def test_each_seed_and_epoch_has_a_different_order():
    problems = [Problem(str(number), "", "") for number in range(20)]
    assert len({tuple(ProblemOrder(problems, seed, 20).problems(step)) for seed in (1, 2) for step in (1, 2)}) == 4
