import json
import shutil
import subprocess
import sys

import pytest

from reasoning_grpo.compliance.system_description import TO_FILL
from reasoning_grpo.runs.log import read_log
from tests.tampering import failed_rules, set_event


def description(results):
    return results.parents[2] / "systems" / "unnamed.json"


def describe(results, **fields):
    stored = json.loads(description(results).read_text()) | fields
    description(results).write_text(json.dumps({name: value for name, value in stored.items() if value is not None}))


def test_one_command_makes_a_submission_that_passes(cli, submission):
    names = [f"{kind}_{number}{end}" for kind, end in (("result", ".txt"), ("run", "")) for number in range(3)]
    assert sorted(path.name for path in submission.iterdir()) == ["report.html", *names]
    assert [read_log(submission / name).value("seed") for name in names] == [1, 2, 3] * 2
    fields = json.loads(description(submission).read_text())
    assert (fields["submitter"], fields["cooling"], fields["number_of_nodes"]) == (TO_FILL, TO_FILL, "1")
    for command in ("check", "audit", "score"):
        status, out, _ = cli(command, submission.parents[2])
        assert status == 0, out
        assert command == "audit" or "provisional" in out
    assert "warning [system] Still to be filled in: submitter" in cli("check", submission)[1]


@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (lambda results: (results / "result_2.txt").unlink(), "runs"),
        (lambda results: shutil.copy(results / "result_0.txt", results / "result_3.txt"), "runs"),
        (lambda results: shutil.copy(results / "result_0.txt", results / "result_1.txt"), "seeds"),
        (lambda results: set_event(results / "result_1.txt", "opt_base_learning_rate", value=0.1), "hyperparameters"),
        (lambda results: set_event(results / "result_1.txt", "rollout.max_lag", value=1), "hyperparameters"),
        (lambda results: set_event(results / "result_1.txt", "system.ranks", value=8), "hyperparameters"),
        (lambda results: set_event(results / "result_1.txt", "cache_clear", value=False), "cache"),
        (lambda results: results.rename(results.with_name("gsm8k")), "layout"),
        (lambda results: description(results).unlink(), "system"),
        (lambda results: description(results).write_text("[1,"), "system"),
        (lambda results: describe(results, cooling=None), "system"),
        (lambda results: describe(results, status="soon"), "system"),
        (lambda results: describe(results, number_of_nodes=2), "system"),
        (lambda results: (results / "result_0.txt").write_bytes(b""), "format"),
    ],
)
def test_tampering_is_caught_by_its_rule(cli, submission, tamper, rule):
    tamper(submission)
    status, out, _ = cli("check", "--json", submission.parents[2])
    assert (status, rule in failed_rules(out)) == (1, True), out
    assert cli("score", submission.parents[2])[0] == 1


def test_files_as_windows_saves_them_read_the_same(cli, submission):
    describe(submission, number_of_nodes=1, cooling="air – 20 °C")
    before = [cli(command, "--json", submission) for command in ("check", "audit", "score")]
    for path in [*submission.rglob("*.txt"), *submission.rglob("*.jsonl"), description(submission)]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert [cli(command, "--json", submission) for command in ("check", "audit", "score")] == before


def test_one_run_may_miss_and_two_may_not(quick_cli, submission, tmp_path):
    for number, verdict in ((0, 0), (1, 1)):
        missed = tmp_path / f"missed_{number}"
        assert quick_cli("run", "sevens", "max_steps=2", f"seed={10 + number}", f"output_dir={missed}")[0] == 1
        set_event(missed / "result.txt", "cache_clear", value=True)
        shutil.copy(missed / "result.txt", submission / f"result_{number}.txt")
        assert quick_cli("check", submission)[0] == verdict
        (score,) = json.loads(quick_cli("score", "--json", submission)[1])["scores"]
        slowest = max(read_log(submission / f"result_{other}.txt").seconds / 60 for other in (1, 2))
        assert score["minutes"] == (None if verdict else pytest.approx(slowest))


def test_runs_are_refused_where_they_would_overwrite_or_repeat(cli, submission, tmp_path):
    status, _, err = cli("run", "sevens", "--runs=3", f"output_dir={submission.parents[2]}")
    assert (status, "never overwritten" in err) == (2, True)
    assert "fresh seed" in cli("run", "sevens", "--runs=3", "seed=1")[2]


def test_a_folder_without_logs_and_too_many_logs(cli, tmp_path, monkeypatch):
    assert "holds no result.txt" in cli("check", tmp_path)[2]
    monkeypatch.setattr("reasoning_grpo.compliance.run_sets.MAX_RUNS", 1)
    for number in range(2):
        (tmp_path / f"result_{number}.txt").touch()
    assert "at most 1" in cli("check", tmp_path)[2]


def test_no_reviewer_command_imports_torch(submission, tmp_path):
    program = f"""
import sys
from reasoning_grpo.cli import app
for command in ("check", "audit", "score", "rcp", "report"):
    app([command, {str(submission)!r}], standalone_mode=False)
assert "torch" not in sys.modules and "matplotlib" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
