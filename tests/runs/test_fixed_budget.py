"""eval.target=null: a run to max_steps, with the initial model evaluated off the clock."""

import shutil

import pytest

from reasoning_grpo.commands.run import run
from reasoning_grpo.config import load_config
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.audit.run_audit import audit_run
from reasoning_grpo.tools.review.rules.check import check_log
from tests.comparing import metrics, records
from tests.conftest import ranks_in_this_process
from tests.tampering import rewrite, set_event

pytestmark = pytest.mark.slow

BUDGET = ["eval.target=null", "max_steps=3", "system.checkpoint_last=true"]


@pytest.fixture(scope="module")
def budget_run(job, benchmark_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    with ranks_in_this_process(job):
        assert run(load_config(str(benchmark_file), [*BUDGET, f"output_dir={folder}"]), "sevens", Node()) == 0
    return folder


def test_it_passes_every_test_of_a_run(quick_cli, budget_run):
    log = read_log(budget_run)
    assert (log.first("run_stop").metadata["status"], log.succeeded) == ("completed", False)
    assert log.line("initial_accuracy") < log.line("run_start")
    assert [quick_cli(command, budget_run)[0] for command in ("check", "audit", "replay")] == [0, 0, 0]
    page = (budget_run / "report.html").read_text()
    assert ("Completed its 3 steps" in page, "FAILED" in page, "provisional" in page) == (True, False, False)


def test_the_initial_evaluation_changes_no_bit_of_training(quick_cli, benchmark_file, budget_run, tmp_path):
    quick_cli("run", benchmark_file, "eval.target=1", "max_steps=3", f"output_dir={tmp_path}")
    assert metrics(tmp_path) == metrics(budget_run)
    assert [path.name for path, _ in records(budget_run).items() ^ records(tmp_path).items()] == ["step_000000.jsonl"]


def test_a_larger_budget_resumes(quick_cli, benchmark_file, budget_run, tmp_path):
    folder = shutil.copytree(budget_run, tmp_path / "run")
    status, _, err = quick_cli(
        "run", benchmark_file, *BUDGET[::2], "max_steps=4", "resume=true", f"output_dir={folder}"
    )
    assert status == 0, err
    assert [quick_cli(command, folder)[0] for command in ("check", "audit")] == [0, 0]


def without_the_initial_accuracy(events):
    events[:] = [event for event in events if event["key"] != "initial_accuracy"]


@pytest.mark.parametrize(
    ("edit", "rule"),
    [
        (lambda log: set_event(log, "initial_accuracy", value=1.0), "accuracy"),
        (lambda log: rewrite(log, without_the_initial_accuracy), "schedule"),
        (lambda log: set_event(log, "max_steps", value=9), "status"),
        (lambda log: set_event(log, "run_stop", status="success"), "status"),
        (lambda log: set_event(log, "target_accuracy", value=1.0), "missed"),
    ],
)
def test_a_false_claim_fails(budget_run, tmp_path, verifier, edit, rule):
    edit(shutil.copytree(budget_run, tmp_path / "run") / "result.txt")
    log = read_log(tmp_path / "run")
    assert rule in {finding.rule for finding in [*check_log(log).failures, *audit_run(log, verifier).failures]}


@pytest.mark.parametrize(("command", "fix"), [("run", "division=open"), ("calibrate", "division=open")])
def test_the_closed_division_needs_a_target(cli, command, fix):
    status, _, err = cli(command, "puzzle", "eval.target=null")
    assert (status, fix in err) == (2, True)
