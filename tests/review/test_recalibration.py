"""A submission stays valid when its benchmark is calibrated."""

import json
from statistics import median

import pytest
import yaml

from reasoning_grpo.config import changed, definitions, load_config, save_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.scoring.recalibration import definitions_so_far
from reasoning_grpo.tools.review.scoring.references import References
from tests.tampering import declare, fill_in


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    """Return a function that puts a consortium's calibration of a shipped benchmark in force."""

    def write(values, name="sevens"):
        (folder := tmp_path / "consortium").mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"benchmark": name, "eval.provisional": False} | values))
        monkeypatch.setenv("REASONING_GRPO_BENCHMARKS", str(folder))
        return folder

    return write


def scored(cli, submission):
    reply = json.loads(cli("score", "--json", submission)[1])
    return reply["scores"][0], reply["ranking"][0]["rank"]


def curves(submission):
    return [read_log(path).curve() for path in sorted(submission.glob("result_*.txt"))]


def test_a_calibration_sets_only_its_own_keys(calibrate):
    calibrate({"eval.target": 0.3, "eval.first_samples": 4096, "model.sha256": "a" * 64}, "deepscaler")
    config = load_config("deepscaler")
    assert (config.division, config.eval.target, config.eval.provisional) == ("closed", 0.3, False)
    assert (
        config.rollout
        == definitions.build_config(definitions.read_layer(definitions.shipped("benchmarks")["deepscaler"])).rollout
    )
    for key, value in (("max_steps", 7), ("loss.clip_low", 0.1), ("system.compile", True)):
        calibrate({key: value}, "deepscaler")
        with pytest.raises(BadInput, match=f"since it changes {key}"):
            load_config("deepscaler")


def test_nor_can_it_change_a_pinned_hash(submission, calibrate):
    calibrate({"data.eval_sha256": "a" * 64})
    with pytest.raises(BadInput, match=r"since it changes data\.eval_sha256"):
        load_config("sevens")


@pytest.mark.slow
def test_a_lower_target_is_scored_from_the_logged_evaluations(cli, submission, calibrate, tmp_path):
    before, _ = scored(cli, submission)
    assert before["first_evaluation"]["minutes"] == median(curve[0].minutes for curve in curves(submission))
    folder = calibrate({"eval.target": 0.2})
    assert cli("rcp", submission, "--target=0.2", "-o", folder / "sevens.json")[0] == 0
    after, rank = scored(cli, submission)
    times = [next(point.minutes for point in curve if point.accuracy >= 0.2) for curve in curves(submission)]
    assert after["minutes"] == pytest.approx(median(times))
    assert (after["minutes"] < before["minutes"], rank, after["rcp_test"][:6]) == (True, 1, "Passed")
    assert cli("package", fill_in(submission.parents[2]), "-o", tmp_path / "a.tar.gz")[0] == 0


@pytest.mark.slow
def test_a_higher_target_lists_it_apart(cli, submission, calibrate, tmp_path):
    before, _ = scored(cli, submission)
    calibrate({"eval.target": 1, "eval.first_samples": 608})
    reply = json.loads(cli("review", submission.parents[2], "-o", tmp_path / "site", "--json")[1])
    (row,) = reply["results"]
    assert (row["review"], row["rank"], row["minutes"]) == ("passed", None, before["minutes"])
    assert "stopped at its own target" in row["reason"]
    assert "Valid, but not ranked" in (tmp_path / "site/index.html").read_text()


@pytest.mark.slow
def test_a_replaced_file_counts_only_if_the_rcp_file_records_it(cli, submission, tmp_path, monkeypatch):
    (configs := tmp_path / "configs").mkdir()
    for name in ("benchmarks", "rcps"):
        (configs / name).mkdir()
    replaced, rcp = definitions_so_far("sevens"), configs / "rcps/sevens.json"
    assert cli("rcp", submission, "--target=0.2", "-o", rcp)[0] == 0
    calibrated = changed(load_config("sevens"), {"eval.target": 0.2, "eval.provisional": False})
    save_config(calibrated, configs / "benchmarks/sevens.yaml")
    monkeypatch.setattr(definitions, "CONFIGS", configs)
    assert "[closed-division]" in cli("check", submission)[1]
    rcp.write_text(References.read(rcp).model_copy(update={"earlier_definitions": replaced}).model_dump_json())
    assert scored(cli, submission)[1] == 1
    for run in submission.glob("run_*"):
        declare(run, "target_accuracy", 0.3)  # a definition that never existed
    assert "[closed-division]" in cli("check", submission)[1]


@pytest.mark.slow
def test_a_provisional_target_may_be_out_of_reach(quick_cli, submission, calibrate, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.commands.report.report_runs", lambda *_, **__: 0)
    monkeypatch.setattr("reasoning_grpo.tools.submit.submission.random_nonce", lambda config: "0" * 32)
    (configs := tmp_path / "configs/benchmarks").mkdir(parents=True)
    save_config(changed(load_config("sevens"), {"eval.target": 1, "max_steps": 4}), configs / "sevens.yaml")
    monkeypatch.setattr(definitions, "CONFIGS", configs.parent)
    status, out, _ = quick_cli("run", "sevens", "--runs=3", f"output_dir={tmp_path / 'far'}")
    assert (status, out.count("First evaluation (not the score)")) == (1, 4), out
    (row,) = json.loads(quick_cli("review", tmp_path / "far", "-o", tmp_path / "site", "--json")[1])["results"]
    assert (row["review"], row["rank"], row["minutes"], row["first_evaluation_minutes"] > 0) == (
        "passed",
        None,
        None,
        True,
    )
    calibrate({"eval.target": 0.01})
    assert scored(quick_cli, tmp_path / "far")[1] == 1
