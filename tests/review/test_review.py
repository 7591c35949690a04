"""One verdict on a submission, and the archive that is handed in."""

import os
import shutil
import tarfile

import pytest

from reasoning_grpo.output.log import read_log
from tests.processes import ROOT
from tests.tampering import declare, fill_in, rewrite, rewrite_steps, set_event


@pytest.mark.slow
def test_an_honest_submission_passes_and_each_test_has_its_row(review, cli, quick_cli, submission):
    rows = review(submission.parents[2], "--replay", cli=quick_cli)
    assert {test: len(details) for test, details in rows["passed"].items()} == {
        "check": 4,
        "source": 1,
        "audit": 3,
        "work": 1,
        "score": 1,
        "replay": 3,
        "outcome": 1,
    }
    assert (rows["failed"], list(rows["skipped"])) == ({}, ["manifest", "weights", "RCP test"])
    status, out, _ = cli("review", submission.parents[2])
    assert (status, out.count("Add --replay"), out.count("warning [provisional]")) == (0, 3, 2), out
    assert out.endswith("Review: PASSED. 10 tests passed, 0 failed, 8 skipped.\n")
    assert "needs 3 runs" in review(submission / "run_0")["skipped"]["score"][0]
    assert "Add --replay" in cli("review", submission, "system.ranks=2")[2]


@pytest.mark.parametrize("release", [1, 2])
def test_the_stored_submissions_pass(review, release):
    rows = review(ROOT / f"tests/stored/release_{release}/submission")
    assert (rows["failed"], set(rows["passed"]) - {"work"}) == ({}, {"check", "audit", "RCP test", "score"})
    assert ("work" in rows["passed"]) == (release > 1)
    assert ("recorded no token ids" in rows["skipped"]["replay"][0]) == (release == 1)


@pytest.mark.slow
def test_an_open_run_that_is_relabelled_in_the_scored_log_alone(review, quick_cli, submission):
    closed = (submission / "result_0.txt").read_bytes()
    declare(submission / "run_0", "submission_division", "open")
    declare(submission / "run_0", "opt_base_learning_rate", 0.0009)
    (submission / "result_0.txt").write_bytes(closed)
    failed = review(submission)["failed"]
    assert (set(failed), "[one-log]" in failed["check"][0]) == ({"check", "audit", "score"}, True)
    assert [quick_cli("replay", submission / name)[0] for name in ("result_0.txt", "run_0")] == [1, 1]

    shutil.copy(submission / "result_0.txt", submission / "run_0/result.txt")
    assert "[agreement] optimizer.learning_rate" in review(submission)["failed"]["audit"][0]
    (submission / "run_0/result.txt").unlink()
    assert "[agreement] division" in review(submission)["failed"]["audit"][0]


def test_a_faster_clock_whichever_figures_are_deleted(review, submission):
    run, start = submission / "run_0", read_log(submission / "run_0").first("run_start").time_ms

    def hurry(events):
        for event in events:
            event["time_ms"] = min(event["time_ms"], start + (event["time_ms"] - start) // 10)

    rewrite_steps(
        run, lambda step, figures: figures.update({name: figures[name] + 1 for name in figures if "seconds" in name})
    )
    rewrite(run / "result.txt", hurry)
    rewrite_steps(run, lambda step, figures: figures.pop("step_seconds"))
    failed = review(submission)["failed"]
    assert ("[clock]" in failed["check"][0], "[figures]" in failed["check"][0]) == (True, True)
    assert "[clock]" in failed["audit"][0]


def test_a_log_cannot_escape_the_replay(review, quick_cli, submission):
    shutil.rmtree(submission / "run_0/rollout_tokens")
    declare(submission / "run_1", "model.name", "/nowhere")
    set_event(submission / "result_2.txt", "model_sha256", value="0" * 64)
    causes = review(submission, "--replay", cli=quick_cli)["failed"]["replay"]
    assert [text in cause for text, cause in zip(["no token ids", "/nowhere", "[model]"], causes, strict=True)] == [
        True
    ] * 3


def test_a_folder_cannot_stand_in_for_the_pinned_model(cli, quick_cli, models, tmp_path, monkeypatch):
    stored = ROOT / "tests/stored/release_2/submission/results/cpu/tiny/run_0"
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-1.5B-Instruct"):
        shutil.copytree(models(), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    for arguments, message in [
        (["run", "tiny"], "but the benchmark pins"),
        (["run", "gsm8k"], "would stand in for Qwen/"),
        (["replay", stored], "would stand in for HuggingFaceTB/"),
    ]:
        status, _, err = quick_cli(*arguments)
        assert (status, message in err) == (2, True), err
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_a_package_repeats_holds_nothing_private_and_is_reviewed(review, cli, submission, tmp_path, monkeypatch):
    root, first, second = fill_in(submission.parents[2]), tmp_path / "a.tar.gz", tmp_path / "b.tar.gz"
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_one")
    for name in ("run_0/checkpoints/step_000001/state.pt", "run_0/console.txt", "run_0/wandb/config.yaml", ".env"):
        (submission / name).parent.mkdir(parents=True, exist_ok=True)
        (submission / name).write_text("hf_not_a_real_one")
    assert cli("package", root, "-o", first)[0] == 0
    moved = shutil.copytree(root, tmp_path / "moved")
    for path in moved.rglob("*.txt"):
        os.utime(path, (1, 1))
        path.chmod(0o600)
    assert (cli("package", moved, "-o", second)[0], first.read_bytes()) == (0, second.read_bytes())
    assert "exists already" in cli("package", root, "-o", first)[2]
    assert "not the root" in cli("package", submission, "-o", tmp_path / "c.tar.gz")[2]

    with tarfile.open(first) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    unpacked = tmp_path / "unpacked/reference"
    results, files = unpacked / "results/unnamed/sevens", [path for path in unpacked.rglob("*") if path.is_file()]
    assert not any(b"hf_not" in path.read_bytes() for path in files)
    assert {"unnamed.json", "config.yaml", "versions.json", "result_2.txt"} <= {path.name for path in files}
    rows = review(unpacked)
    assert (rows["failed"], "manifest" in rows["passed"]) == ({}, True)
    (results / "run_1/versions.json").unlink()
    (results / "run_2/memory.json").write_text("{}")
    shutil.copy(results / "run_0/result.txt", results / "run_0/attempt_9.txt")
    (causes,) = review(unpacked)["failed"]["manifest"]
    for text in ("run_1/versions.json is missing", "run_2/memory.json was changed", "attempt_9.txt was added"):
        assert text in causes


@pytest.mark.slow
def test_no_package_comes_of_a_failing_submission_a_secret_or_a_link(cli, submission, tmp_path, monkeypatch):
    arguments, versions = (
        ["package", fill_in(submission.parents[2]), "-o", tmp_path / "a.tar.gz"],
        submission / "run_0/versions.json",
    )
    monkeypatch.setenv("SERVER_API_KEY", "not-a-real-key")
    versions.write_text("not-a-real-key")
    status, out, err = cli(*arguments)
    assert (status, "value of SERVER_API_KEY" in err, "not-a-real-key" in out + err) == (2, True, False)
    versions.unlink()
    versions.symlink_to(ROOT / "LICENSE")
    assert "outside the submission" in cli(*arguments)[2]
    versions.unlink()
    (submission / "run_1/metrics.jsonl").unlink()
    assert (cli(*arguments)[0], list(tmp_path.glob("*.tar.gz*"))) == (1, [])
