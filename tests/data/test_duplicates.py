from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.data import duplicates
from reasoning_grpo.data.duplicates import near_duplicates, question_key
from reasoning_grpo.records import Problem
from tests.miniature import write_rows

QUESTION = "A farmer has 17 sheep and buys 4 more at the market each week. How many sheep has the farmer after 9 weeks?"


def problems(questions):
    return [Problem(str(number), question, "1") for number, question in enumerate(questions)]


@given(st.data(), st.lists(st.sampled_from(["Find", "$", "x", "^2", "+", r"\frac{1}{2}", r"\\", "=", "."]), min_size=1))
def test_spacing_makes_no_new_problem(data, tokens):
    spaces = st.sampled_from(["", " ", "  ", "\n", "\t", "\N{NO-BREAK SPACE}", "~", r"\,", r"\ ", r"\quad "])
    spaced = "".join(token + data.draw(spaces) for token in tokens)
    assert question_key(spaced) == question_key("".join(tokens)) != question_key(f"{spaced}1")


def test_a_space_between_digits_counts():
    assert question_key("Double 2 1/2.") == question_key(r"Double 2 \, 1 / 2.") != question_key("Double 21/2.")


def test_a_reworded_question_is_a_near_duplicate_and_another_is_not():
    held_out = problems([QUESTION, "What is 6+7?", "How many sheep has the farmer?"])
    training = problems([QUESTION.replace("market", "fair"), "What is 6-7?"])
    assert near_duplicates(held_out, training) == held_out[:1]


edits = st.lists(st.tuples(st.integers(0, 21), st.sampled_from(["", "goat", "a b c"])), max_size=4).map(
    lambda changes: " ".join(dict(changes).get(place, word) for place, word in enumerate(QUESTION.split()))
)


@given(st.lists(edits, max_size=6).map(problems), st.lists(edits, max_size=3).map(problems))
def test_the_index_finds_what_comparing_all_pairs_finds(held_out, training):
    def is_near(*pair):
        first, second = (duplicates._trigrams(problem.question) for problem in pair)
        return len(first & second) / len(first | second) >= duplicates.SIMILARITY

    expected = [problem for problem in held_out if any(is_near(problem, other) for other in training)]
    assert near_duplicates(held_out, training) == expected


def test_prepare_counts_near_duplicates(cli, benchmark_file, tmp_path):
    def source(split, *questions):
        rows = [{"question": question, "answer": "1"} for question in questions]
        return f"data.{split}={write_rows(tmp_path / f'{split}.jsonl', rows)}"

    status, out, _ = cli("prepare", benchmark_file, source("train", "1+2+3?", "7"), source("eval", "1+2+3", "4+5"))
    assert (status, "Near-duplicates: 1 of 2 eval problems have one in train, such as '1+2+3'" in out) == (0, True), out
