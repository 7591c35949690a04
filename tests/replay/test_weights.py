"""The passing weights: kept by a submission's runs, and confirmed by `review`."""

import json
import shutil
import tarfile

import pytest
from safetensors.torch import load_file, save_file

from reasoning_grpo.models.folders import model_sha256
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.replay import limits
from tests.review.conftest import review  # noqa: F401
from tests.tampering import fill_in, rewrite, rewrite_steps, set_event


@pytest.fixture
def weights_test(quick_cli, submission):
    def status_and_detail(*arguments):
        reply = json.loads(quick_cli("review", submission / "result_0.txt", *arguments, "--json")[1].splitlines()[-1])
        (test,) = (test for test in reply["tests"] if test["test"] == "weights")
        return test["status"], test["detail"]

    return status_and_detail


@pytest.fixture
def weights(made_submission, submission):
    kept = made_submission[0] / "results/unnamed/sevens/run_0/passing_weights"
    return shutil.copytree(kept, submission / "run_0" / "passing_weights")


def test_only_a_submissions_run_keeps_its_weights_and_logs_their_hash(submission, weights, finished_run):
    assert read_log(submission / "result_0.txt").value("passing_weights_sha256") == model_sha256(weights)
    assert not (finished_run[0] / "passing_weights").exists()


@pytest.mark.slow
def test_they_confirm_the_last_evaluation_wherever_they_are_given(weights_test, weights, tmp_path):
    status, detail = weights_test()
    assert (status, "accuracy confirmed" in detail) == ("passed", True)
    (tmp_path / "apart" / "empty").mkdir(parents=True)
    shutil.move(weights, tmp_path / "apart")
    assert weights_test()[0] == weights_test("--weights", tmp_path / "apart" / "empty")[0] == "skipped"
    assert weights_test("--weights", tmp_path / "apart")[0] == "passed"


@pytest.mark.slow
def test_weights_that_miss_the_target_cost_the_rank(quick_cli, weights_test, weights, submission, models, tmp_path):
    save_file(load_file(models() / "model.safetensors"), next(weights.glob("*.safetensors")), {"format": "pt"})
    assert "error [weights]" in weights_test()[1]
    set_event(submission / "result_0.txt", "passing_weights_sha256", value=model_sha256(weights))
    out = quick_cli("review", submission.parents[2], "-o", tmp_path / "site", "--json")[1]
    (result,) = json.loads(out.splitlines()[-1])["results"]
    assert (result["rank"], "too far below the target" in result["reason"]) == (None, True)


@pytest.mark.slow
def test_another_runs_weights_reach_the_target_but_did_not_come_from_this_training(
    review,  # noqa: F811
    quick_cli,
    made_submission,
    weights,
    submission,
):
    passed = review(submission / "result_0.txt", "--replay", cli=quick_cli)["passed"]
    assert "cosine with the passing weights 1.000" in passed["replay"][0]
    shutil.copytree(made_submission[0] / "results/unnamed/sevens/run_1/passing_weights", weights, dirs_exist_ok=True)
    set_event(submission / "result_0.txt", "passing_weights_sha256", value=model_sha256(weights))
    rows = review(submission / "result_0.txt", "--replay", cli=quick_cli)
    assert ("weights" in rows["passed"], "[provenance]" in rows["failed"]["replay"][0]) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("weights_of_run", "rank"), [(0, 1), (1, None)])
def test_drift_does_not_excuse_another_runs_weights(
    quick_cli, made_submission, weights, submission, tmp_path, monkeypatch, weights_of_run, rank
):
    kept = made_submission[0] / f"results/unnamed/sevens/run_{weights_of_run}/passing_weights"
    shutil.copytree(kept, weights, dirs_exist_ok=True)
    set_event(submission / "result_0.txt", "passing_weights_sha256", value=model_sha256(weights))
    rewrite_steps(submission / "run_0", lambda step, metrics: step == 4 and metrics.update(grad_norm=99.0))
    monkeypatch.setattr(limits, "DRIFT", 1e-12)
    out = quick_cli("review", submission.parents[2], "--replay", "-o", tmp_path / "site", "--json")[1]
    (result,) = json.loads(out.splitlines()[-1])["results"]
    assert (result["review"], result["rank"], ", 0 undecided" in result["verified"]) == ("passed", rank, False), result


def test_a_false_verdict_fails(weights_test, weights, submission):
    rewrite(max((submission / "run_0" / "evals").iterdir()), lambda rows: rows[0].update(completion="3"))
    assert weights_test()[0] == "failed"


def test_the_architecture_is_the_benchmarks_and_not_the_submitters(weights_test, weights, submission):
    (weights / "config.json").write_text(json.dumps({"model_type": "none", "auto_map": {"AutoConfig": "code.Config"}}))
    set_event(submission / "result_0.txt", "passing_weights_sha256", value=model_sha256(weights))
    assert weights_test()[0] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("asked", [[], ["--weights"]])
def test_they_stay_out_of_the_archive_unless_asked_for(quick_cli, weights, submission, tmp_path, asked):
    status, out, err = quick_cli("package", fill_in(submission.parents[2]), "-o", tmp_path / "out.tar.gz", *asked)
    assert status == 0, out + err
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        assert any("passing_weights" in name for name in archive.getnames()) == bool(asked)
