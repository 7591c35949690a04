"""Files as people save them."""

import gzip
import json
import shutil
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data import sources, text_tables
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import messages_of

CLEAN = [("Café, or\ntea?", "007"), ("Half?", "1/2"), ("Price?", "2.50"), ("Symbol?", "NA"), ("When?", "2024-01-02")]
ROWS = [{"question": question, "answer": answer} for question, answer in CLEAN]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Café, or\ntea?",007\nHalf?,1/2\nPrice?,2.50\nSymbol?,NA\nWhen?,2024-01-02\n'
USER, SYSTEM = {"role": "user", "content": "q"}, {"role": "system", "content": "Think."}
FILES = Path(__file__).parents[1] / "cases" / "files"
SUMS = [(f"What is {number} + 2?", str(number + 2)) for number in (1, 2, 3)]


def problems(source, system=None, custom_reward=False, **settings):
    rows = sources.read_problems(str(source), DataConfig(train="", **settings), system, custom_reward)
    return [row[:2] for row in rows]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return problems(tmp_path / name, **settings)

    return write_and_read


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text + "\n  \n",
        lambda text: text.rstrip(),
        lambda text: text.replace("question", "Question ").replace("answer", "ANSWER"),
        lambda text: text.replace("question", "problem").replace("answer", "Expected Answer"),
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a [1].CSV", CSV),
        ("a.csv", CSV.replace(",", ";").replace("é;", "é,")),
        ("a.tsv", CSV.replace(",", "\t").replace("é\t", "é,")),
    ],
    ids=["jsonl", "lines-in-json", "json", "csv", "semicolons", "tabs"],
)
def test_the_same_problems_however_saved(read, name, text, saved):
    assert read(name, saved(text)) == CLEAN


@pytest.mark.parametrize(
    ("name", "text", "question"),
    [
        ("a.tsv", "question\tanswer\tsource, year, page, line\nOne, two, three?\t4\tx\n", "One, two, three?"),
        ("a.csv", "question;answer;source, year\nOne, two?;4;x\n", "One, two?"),
        ("a.csv", 'question;answer;"a, b, c, d"\nOne, two?;4;x\n', "One, two?"),
        ("a.csv", "question,answer,source; year\nOne; two; three?,4,x\n", "One; two; three?"),
        ("a.csv", "question\tanswer\nOne, two?\t4\n", "One, two?"),
        ("a.csv", '"question";"answer"\r\n"One, two?";"4"\r\n', "One, two?"),
        ("a.csv", "question,answer\rOne?,4\r", "One?"),
    ],
)
def test_the_delimiter_comes_from_the_header(read, name, text, question):
    assert read(name, text) == [(question, "4")]


def test_a_tsv_file_is_never_split_on_commas(read):
    assert read("a.tsv", "question\nOne, two?\n", custom_reward=True) == [("One, two?", "")]
    with pytest.raises(BadInput, match=r"commas and no tabs.*rename it to \.csv"):
        read("a.tsv", "question,answer\nq,4\n")


def test_concatenated_files_may_each_have_a_byte_order_mark(read):
    assert read("a.jsonl", f"\ufeff{JSONL}\ufeff{JSONL}") == CLEAN * 2


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_bad_byte_far_into_a_file_is_reported_with_its_line(read, name):
    content = ("question,answer\n" + "Café?,1\n" * 5000).encode() + "Café?,1\n".encode("cp1252")
    with pytest.raises(BadInput, match="line 5002: not UTF-8"):
        read(name, gzip.compress(content) if name.endswith(".gz") else content)


def test_numbers_stay_as_written(read):
    written = ["18", "2.50", "1e3", "123456789012345678901234567890", "-0.0"]
    text = "".join(f'{{"question": "q", "answer": {number}}}\n' for number in written)
    assert [answer for _, answer in read("a.jsonl", text)] == written


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a [1].parquet")
    assert problems(tmp_path / "a [1].parquet") == CLEAN
    pq.write_table(
        pa.table({"question": list("abcd"), "answer": [1e-7, 2.5, None, float("nan")]}), tmp_path / "b.parquet"
    )
    assert [answer for _, answer in problems(tmp_path / "b.parquet")] == ["0.0000001", "2.5", "", ""]


def test_a_data_set_repository_with_a_config(tmp_path):
    (tmp_path / "main").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "main" / "test-00000-of-00001.parquet")
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: test, path: main/test-*}\n---\n"
    )
    assert problems(f"hub:{tmp_path}:main:test") == CLEAN
    with pytest.raises(BadInput, match=r"Cannot load .*split"):
        problems(f"hub:{tmp_path}:main:train")


@pytest.mark.parametrize(
    "name",
    [
        *("verl_layout.parquet", "trl_chat_prompt.jsonl", "olympiadbench_list_answer.jsonl"),
        *("problem_and_question_equal.jsonl", "rows.jsonl.gz", "shards"),
    ],
)
def test_the_layouts_of_public_data_sets(name):
    assert problems(FILES / name) == SUMS


def test_dotted_columns_a_system_turn_and_excels_first_line(read):
    assert [answer for _, answer in problems(FILES / "verl_layout.parquet", answer_column="extra_info.index")] == list(
        "012"
    )
    assert read("a.csv", "prompt,reward_model.ground_truth\nq,3") == [("q", "3")]
    assert read("a.jsonl", json.dumps({"prompt": [SYSTEM, USER], "answer": 1}), system="Think.") == [("q", "1")]
    assert read("a.csv", "\ufeffsep=|\r\nquestion|answer\r\na, b; c|1\r\n") == [("a, b; c", "1")]
    assert read("a.csv.gz", gzip.compress(CSV.encode())) == CLEAN


def test_a_prompt_of_several_messages_is_kept_whole(read):
    chat = [SYSTEM, USER, USER | {"role": "assistant"}, USER]
    row = json.dumps({"prompt": chat, "answer": 1})
    for system, kept in ((None, chat), ("Think.", chat[1:])):
        ((question, _),) = read("a.jsonl", row, system=system)
        assert messages_of(question) == kept
    with pytest.raises(BadInput, match=r"differs from prompt\.system"):
        read("a.jsonl", row, system="Guess.")


def test_a_saved_data_set(tmp_path):
    import datasets

    saved = datasets.Dataset.from_list(ROWS)
    saved.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=saved, test=saved).save_to_disk(tmp_path / "both")
    assert problems(tmp_path / "one") == problems(tmp_path / "both/test") == CLEAN
    with pytest.raises(BadInput, match=r"several splits \(test, train\)"):
        problems(tmp_path / "both")


@pytest.mark.parametrize(("extra", "message"), [("test-0.parquet", "several splits"), ("train.csv", "several formats")])
def test_a_folder_that_would_mix_data_is_refused(tmp_path, extra, message):
    with pytest.raises(BadInput, match="holds no data file"):
        problems(tmp_path)
    shutil.copytree(FILES / "shards", tmp_path, dirs_exist_ok=True)
    (tmp_path / extra).touch()
    with pytest.raises(BadInput, match=message):
        problems(tmp_path)


def test_a_whole_solution_never_becomes_the_gold():
    rows = sources.read_problems(str(FILES / "solution_without_box.jsonl"), DataConfig(train=""))
    unboxed = "solution without a boxed answer"
    assert [row.fault or row.answer for row in rows] == ["3", unboxed, "4", "5", unboxed, "several boxed answers", "7"]


def test_usual_layouts_and_chosen_columns(read):
    assert read("a.csv", 'question,answer\nq,"2+2=4\n#### 1,004"') == [("q", "1,004")]
    assert read("a.csv", "problem,solution\nq,So \\boxed{4}.") == [("q", "4")]
    assert read("a.csv", "Body,Question,Answer\nTom has 2.,How many?,2") == [("Tom has 2. How many?", "2")]
    assert read("a.csv", "question,q,a,answer\n1,2,3,4", question_column="Q", answer_column="a") == [("2", "3")]
    assert read("a.jsonl", '{"question": "q"}\n{"question": "r", "answer": 0}') == [("q", ""), ("r", "0")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": ', r"a\.jsonl, line 7: not valid JSON"),
        ("a.jsonl", JSONL + "4", "line 6: a row must be an object"),
        ("a.jsonl", '{"question": ["a"], "answer": 1}', "line 1: question holds a list"),
        (
            "a.jsonl",
            '{"question": "q", "problem": "r", "answer": 1}',
            "line 1: the columns 'question' and 'problem' differ",
        ),
        ("a.jsonl", json.dumps({"prompt": [USER, USER | {"role": "assistant"}], "answer": 1}), "ends with a user turn"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "not a whole gzip file"),
        ("a.jsonl.gz", JSONL, "not a whole gzip file"),
        ("a.jsonl", '{"question": "\\ud800", "answer": 1}', "line 1: .*surrogate"),
        ("a.jsonl", '{"a":' * 9000, "nested too deeply"),
        ("a.json", '[\n{"question": "q"},\n]', "line 3: not valid JSON"),
        ("a.csv", "question,answer\nq,1,250\n", "line 2: 3 values under 2 column names"),
        ("a.csv", 'question,answer\n"q,1\nr,2\n', "not valid CSV"),
        ("a.csv", "question;answer\nq;1,250\n", "line 2: the comma in 1,250 may be a decimal point"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "repeated"),
        ("a.csv", "question,answer,target\nq,1,2\n", r"either could be meant\. Set data\.answer_column"),
        ("a.csv", "q,a\n1,2\n", r"no column named question.*'q', 'a'\. Set data\.question_column"),
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "line 1: not UTF-8"),
        ("a.csv", "", "has no rows"),
        ("a.parquet", "text", "Check that it is a Parquet file"),
        ("a.xlsx", "text", "unknown file type"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_explained(read, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("source", "message"),
    [("missing.jsonl", "is not a file"), ("hub:x", "write hub:REPOSITORY"), ("hub:no/such:train", "Cannot load")],
)
def test_bad_sources_are_explained(source, message):
    with pytest.raises(BadInput, match=message):
        problems(source)


def test_limits_of_size(read, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROWS", 4)
    with pytest.raises(BadInput, match="over 4 rows"):
        read("a.jsonl", JSONL)
    monkeypatch.setattr(text_tables, "MAX_LINE_CHARACTERS", 50)
    with pytest.raises(BadInput, match="line 1: over"):
        read("a.json", json.dumps(ROWS))
    with pytest.raises(BadInput, match="JSON array of over"):
        read("a.json", json.dumps(ROWS, indent=1))
