import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.output.log import read_log
from reasoning_grpo.records import Problem, Verdict
from reasoning_grpo.tools.review.audit.regrading import Regrader, StoredCompletion
from reasoning_grpo.verifier.grading import Verifier
from tests.tampering import failed_rules, rewrite, set_event

EVALUATION, ROLLOUTS = "run_0/evals/step_000002.jsonl", "run_0/rollouts/step_000003.jsonl"


def row(path, **fields):
    """Changes the first row, or of rollouts the first kept group. A function maps the old value."""

    def change(rows):
        first = next(candidate for candidate in rows if candidate.get("chosen", True))
        first |= {name: new(first[name]) if callable(new) else new for name, new in fields.items()}

    return lambda results: rewrite(results / path, change)


def rows(path, change):
    return lambda results: rewrite(results / path, change)


def event(key, **change):
    return lambda results: set_event(results / "result_0.txt", key, **change)


def one_more_candidate(groups):
    for name in ("completions", "lengths", "verdicts", "rewards"):
        groups[0][name].append(groups[0][name][0])


@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (event("eval_accuracy", value=11 / 13), "accuracy"),
        (row(EVALUATION, completion="8", verdict="correct", correct=True), "grading"),
        (row(EVALUATION, completion="8", verdict="wrong", correct=True), "grading"),
        (row(EVALUATION, answer="8", completion="8", verdict="correct", correct=True), "coverage"),
        (rows(EVALUATION, list.pop), "coverage"),
        (rows(EVALUATION, lambda all: all.__setitem__(0, all[1])), "coverage"),
        (row(EVALUATION, weights_version=9), "weights"),
        (lambda results: (results / EVALUATION).unlink(), "records"),
        (row(EVALUATION, verdict="fine"), "records"),
        (row(ROLLOUTS, chosen=[99]), "records"),
        (event("eval_accuracy", step=4), "records"),
        (row("run_0/data/eval.jsonl", answer="8"), "data"),
        (rows("run_0/data/train.jsonl", list.pop), "data"),
        (event("seed", value=77), "order"),
        (rows(ROLLOUTS, list.reverse), "order"),
        (row(ROLLOUTS, question="1+1?"), "order"),
        (row(ROLLOUTS, weights_version=1), "weights"),
        (event("rollout.max_lag", value=1), "weights"),
        (row(ROLLOUTS, completions=lambda old: ["8"] * len(old)), "grading"),
        (row(ROLLOUTS, rewards=lambda old: [1.0] * len(old)), "reward"),
        (row(ROLLOUTS, lengths=lambda old: [7] * len(old)), "length"),
        (row(ROLLOUTS, chosen=lambda old: old[1:]), "selection"),
        (row(ROLLOUTS, rescued=lambda old: not old), "selection"),
        (rows(ROLLOUTS, one_more_candidate), "selection"),
        (row(ROLLOUTS, advantages=lambda old: [1.01 * advantage for advantage in old]), "advantage"),
        (row("run_0/metrics.jsonl", reward=0.9), "metrics"),
        (event("tracked_stats", value={"reward": 0.9}), "metrics"),
        (event("verifier_version", value=0), "verifier"),
        (rows("result_0.txt", lambda events: [events.pop() for _ in ("weights' hash", "run_stop")]), "format"),
        (rows("result_0.txt", list.clear), "format"),
    ],
)
def test_tampering_is_caught_by_its_rule(cli, submission, tamper, rule):
    tamper(submission)
    status, out, _ = cli("audit", "--json", submission / "result_0.txt")
    assert (status, rule in failed_rules(out)) == (1, True), out


@pytest.mark.slow
def test_it_sees_an_accuracy_that_check_cannot(cli, submission):
    event("eval_accuracy", value=11 / 13)(submission)
    assert cli("check", submission)[0] == 0
    status, out, _ = cli("audit", submission)
    line = read_log(submission / "result_0.txt").line("eval_accuracy")
    assert (status, f"result_0.txt:{line}: error [accuracy]" in out) == (1, True)


def test_a_finding_names_the_record_and_a_flood_is_cut_short(cli, submission, monkeypatch):
    rewrite(submission / EVALUATION, lambda answers: [answer.update(weights_version=0) for answer in answers])
    monkeypatch.setattr("reasoning_grpo.tools.review.audit.run_audit.MAX_FINDINGS", 2)
    out = cli("audit", submission / "run_0")[1]
    assert "evals/step_000002.jsonl:2: error [weights]" in out
    assert "stopped after 2 errors" in out


def test_a_machine_too_slow_for_an_answer_does_not_fail_an_honest_run(cli, finished_run, monkeypatch):
    monkeypatch.setattr(Verifier, "grade", lambda self, cases, *_: [Verdict.TIMEOUT] * len(cases))
    status, out, _ = cli("audit", finished_run[0])
    assert (status, "warning [grading]" in out) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("verdict", [Verdict.TIMEOUT, Verdict.FAULT])
def test_right_answers_cannot_be_marked_as_unjudged(quick_cli, benchmark_file, tmp_path, verdict):
    def grade_falsely(self, cases, *settings, grade=Verifier.grade):
        """Hide every correct completion of more than one character, so that only short ones are rewarded."""
        graded = zip(grade(self, cases, *settings), cases, strict=True)
        return [verdict if true is Verdict.CORRECT and len(text) > 1 else true for true, (_, text) in graded]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Verifier, "grade", grade_falsely)
        quick_cli("run", benchmark_file, "max_steps=2", f"output_dir={tmp_path}")
    status, out, _ = quick_cli("audit", "--json", tmp_path)
    assert (status, failed_rules(out)) == (1, {"grading"}), out


@pytest.mark.slow
def test_a_timeout_is_believed_only_of_algebra_that_is_slow_here_too(verifier, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.verifier.grading.TIME_LIMIT_SECONDS", 1)
    answers = [
        StoredCompletion(Problem("", "", "2x"), rf"\boxed{{{text}}}", Verdict.TIMEOUT, 0)
        for text in ("x+x", "9^{9^{9^9}}")
    ]
    quick, endless = Regrader(load_config("gsm8k"), 3, verifier, None).findings(answers)
    assert (quick.rule, quick.is_failure, endless) == ("grading", True, None)


@pytest.mark.parametrize(
    ("contract", "text", "stored", "severity"),
    [
        (4, "(C) ⅔", Verdict.CORRECT, None),
        (4, "(C) ⅔", Verdict.WRONG, True),
        (3, "(C) ⅔", Verdict.WRONG, None),
        (3, "(C) ⅔", Verdict.CORRECT, True),
        (3, "⅔ or 4/6", Verdict.WRONG, None),
        (3, "⅔", Verdict.WRONG, True),
        (2, "⅔", Verdict.WRONG, None),
        (2, "⅔", Verdict.CORRECT, True),
        (2, "2/3", Verdict.WRONG, True),
        (2, r"\omega=2/3", Verdict.WRONG, False),
        (1, "2/3", Verdict.WRONG, False),
    ],
)
def test_an_earlier_run_is_graded_by_its_own_contract(verifier, contract, text, stored, severity):
    answer = StoredCompletion(Problem("", "", r"\frac{2}{3}"), rf"\boxed{{{text}}}", stored, stored == "correct")
    (finding,) = Regrader(load_config("gsm8k"), contract, verifier, None).findings([answer])
    assert (finding and finding.is_failure) is severity


def test_under_the_first_contract_a_whole_number_is_still_held_to_its_verdict(verifier):
    answer = StoredCompletion(Problem("", "", "7"), r"So \boxed{8}.", Verdict.CORRECT, 1)
    assert Regrader(load_config("gsm8k"), 1, verifier, None).findings([answer])[0].is_failure
