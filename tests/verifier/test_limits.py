"""No input makes the verifier raise, hang or leave a process behind."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier import grading
from reasoning_grpo.verifier.grading import Verifier
from tests.processes import is_alive

GOOD = (r"\sqrt{8}", r"\boxed{2\sqrt{2}}")
PIECES = [
    *"0123456789.,-+/^_!%$=<>:&|(){}[] xei\n\0²½−٣\ud800",
    *(r"\frac", r"\sqrt", r"\text{", r"\boxed{", r"\pm", r"\cup", r"\infty", r"\\", r"\,", r"\{", r"\}"),
    *(r"\overline{", r"\times", "10^{", r"\begin{pmatrix}", "or", "cm"),
    *("(C)", "OR", "_{10}", "th", "pm", r"\forall x", r"\setminus", "(0,2)"),
]
latex = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)
# Far above the time that grading needs, and far below that of a hang.
HANG_SECONDS = 60


def towers(count):
    return [("7", rf"\boxed{{{9 + n}^{{9^{{9^9}}}}}}") for n in range(count)]


def new_workers(before):
    return [process.pid for process in multiprocessing.active_children() if process not in before]


@pytest.fixture(scope="module")
def impatient():
    with Verifier(seconds=1) as verifier:
        yield verifier


@pytest.mark.slow
@settings(max_examples=400)
@given(st.one_of(latex, st.text(), st.just("7")), st.one_of(latex, st.text()))
def test_any_text_gets_a_verdict_in_time(impatient, gold, answer):
    start = time.monotonic()
    verdicts = [
        *impatient.grade([(gold, rf"\boxed{{{answer}}}")], "boxed"),
        *impatient.grade([(gold, answer)], "last_number"),
    ]
    assert all(isinstance(verdict, Verdict) for verdict in verdicts)
    assert time.monotonic() - start < HANG_SECONDS


@pytest.mark.slow
@settings(max_examples=300)
@example([r" \text{a}"], "1", "?")
@given(st.lists(st.sampled_from([*PIECES, r"\text{a}", r"\text{ }", "\\boxed"]), min_size=1, max_size=3), latex, latex)
def test_repetition_cannot_stall_the_part_that_has_no_time_limit(unit, before, after):
    unit, start = "".join(unit), time.thread_time()
    longest = before + unit * ((grading.MAX_ANSWER_CHARACTERS - 200) // len(unit)) + after
    assert grading.grade_plain(longest, rf"\boxed{{1{longest}}}", "boxed")
    for extraction in ("boxed", "last_number"):
        assert grading.grade_plain("7", unit * (20_000 // len(unit)) + after, extraction)
    assert time.thread_time() - start < grading.TIME_LIMIT_SECONDS


def test_answers_past_the_limits_of_size_are_wrong(verifier):
    def graded(padding=0, zeros=0):
        return verifier.grade([("7", " " * padding + rf"\boxed{{{'0' * zeros}7}}")], "boxed")[0]

    assert [graded(zeros=999), graded(zeros=1000)] == ["correct", "wrong"]
    assert [graded(padding=1_900_000), graded(padding=2_000_000)] == ["correct", "wrong"]


def test_plain_answers_start_no_worker():
    before = multiprocessing.active_children()
    with Verifier() as verifier:
        assert verifier.grade([("7", r"\boxed{7.0}"), ("7", r"\boxed{8}")], "boxed") == ["correct", "wrong"]
        assert new_workers(before) == []


@pytest.mark.slow
def test_more_hangs_than_workers_from_other_threads():
    before = multiprocessing.active_children()
    with Verifier(workers=2, seconds=1) as verifier, ThreadPoolExecutor(3) as threads:
        assert verifier.grade([GOOD], "boxed") == ["correct"]
        first = new_workers(before)
        results = threads.map(lambda tower: verifier.grade([tower, GOOD], "boxed"), towers(3), timeout=HANG_SECONDS)
        assert list(results) == [["timeout", "correct"]] * 3
        assert not all(map(is_alive, first))
    assert new_workers(before) == []


@pytest.mark.slow
def test_time_without_a_processor_does_not_count():
    before = multiprocessing.active_children()
    with Verifier(workers=1, seconds=1) as verifier, ThreadPoolExecutor(1) as thread:
        assert verifier.grade([GOOD], "boxed") == ["correct"]
        (worker,) = new_workers(before)
        graded = thread.submit(
            verifier.grade, [("1", rf"\boxed{{\sin^2 {n}x + \cos^2 {n}x}}") for n in range(2, 9)], "boxed"
        )
        for _ in range(2):  # as a busy machine would, for longer than the limit
            time.sleep(0.03)
            os.kill(worker, signal.SIGSTOP)
            time.sleep(1.5)
            os.kill(worker, signal.SIGCONT)
        assert graded.result() == ["correct"] * 7


@pytest.mark.slow
def test_a_killed_worker_is_replaced():
    before = multiprocessing.active_children()
    with Verifier(workers=1) as verifier:
        assert verifier.grade([GOOD], "boxed") == ["correct"]
        (worker,) = new_workers(before)
        os.kill(worker, signal.SIGKILL)
        assert verifier.grade([GOOD], "boxed") == ["correct"]


@pytest.mark.slow
def test_the_memory_cap_is_a_fault_and_not_a_wrong_answer():
    with Verifier(workers=1, seconds=HANG_SECONDS, memory_bytes=2**25) as verifier:
        assert verifier.grade([("7", r"\boxed{2^{10^{10}}}"), GOOD], "boxed") == ["fault", "correct"]
