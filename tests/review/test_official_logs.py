"""MLPerf's own logs: the published ones, and synthetic ones in the form of earlier rounds."""

import json
from pathlib import Path

import pytest
from mlperf_logging.rcp_checker.rcp_checker import RCP_Checker, check_directory

from reasoning_grpo.output.log import MARK, read_log
from tests.tampering import failed_rules, set_event

LORA = {"opt_learning_rate_training_steps": 1024, "opt_adamw_weight_decay": 0.0001, "lora_alpha": 32, "lora_rank": 16}
LORA |= {"opt_base_learning_rate": 0.0004, "opt_gradient_clip_norm": 0.3, "global_batch_size": 8}
PHASES = ["block_start", "epoch_start", "epoch_stop", "block_stop", "eval_start", "eval_accuracy", "eval_stop"]


def synthetic_logs(
    folder, samples, benchmark="llama2_70b_lora", settings=LORA, runs=10, unit="samples_count", last=0.92
):
    """Logs without the keys that ruleset 6.1 added. Each run takes 10 minutes."""
    start = {"cache_clear": True, "init_start": None, "submission_benchmark": benchmark, "submission_org": "Acme"}
    start |= {"submission_division": "closed", "submission_status": "onprem", "submission_platform": "box"}
    for number in range(runs):
        plain = start | settings | {"seed": number, "gradient_accumulation_steps": 1, "init_stop": None}
        plain |= {"run_start": None, "train_samples": 3901, "eval_samples": 173}
        events = [(0, key, value, {}) for key, value in plain.items()]
        for minutes, value, place in ((5, 1.2, {unit: samples / 2}), (10, last, {unit: samples})):
            events += [(minutes, key, value, place) for key in PHASES]
        events.append((10, "run_stop", None, {"status": "success"}))
        lines = [
            MARK + json.dumps({"time_ms": 1 + 60_000 * minutes, "key": key, "value": value, "metadata": metadata})
            for minutes, key, value, metadata in events
        ]
        (folder / f"result_{number}.txt").write_text("\n".join(lines))
    return folder


def scored(cli, folder):
    status, out, _ = cli("score", "--json", folder)
    return status, json.loads(out)["scores"][0]


@pytest.mark.slow
def test_a_log_is_judged_by_a_ruleset_of_its_own_time_and_its_loss_makes_a_curve(cli, tmp_path):
    status, out, _ = cli("check", synthetic_logs(tmp_path, 9000))
    assert (status, "It satisfies MLPerf's ruleset 6.0.0" in out) == (0, True), out
    assert [point.accuracy for point in read_log(tmp_path / "result_0.txt").curve()] == [1.2, 0.92]
    status, score = scored(cli, tmp_path)
    assert (status, score["minutes"], score["rcp_test"][:36]) == (0, 10, "Passed. The runs needed 9000 samples")
    assert check_directory(str(tmp_path), "training", "5.0.0", False, False, rcp_pass="pruned_rcps")[0]
    set_event(tmp_path / "result_0.txt", "lora_rank", value=8)
    assert failed_rules(cli("check", "--json", tmp_path)[1]) == {"mlperf:lora_rank"}


def test_an_offline_evaluation_is_dated_by_its_weights():
    log = read_log(Path(__file__).parents[1] / "cases/files/mlperf_offline_eval/result_0.txt")
    assert (log.first("eval_accuracy").time_ms - log.first("run_start").time_ms) / 60_000 == 36
    assert [(point.minutes, point.accuracy) for point in log.curve()] == [(20, 0.75)]


def test_our_passing_evaluation_is_dated_at_the_score(finished_run):
    log = read_log(finished_run[0])
    assert log.curve()[-1].minutes == pytest.approx(log.seconds / 60, rel=1e-9)


@pytest.mark.slow
def test_the_rcp_test_has_mlperfs_count_of_runs(cli, tmp_path):
    limit = RCP_Checker("training", "6.0.0", "llama2_70b_lora", False)._find_rcp(8, "pruned_rcps")["Min Epochs"]
    status, score = scored(cli, synthetic_logs(tmp_path, 1000))
    assert (status, score["minutes"], f"for 10 runs under {limit:.0f} is" in score["rcp_test"]) == (1, None, True)
    (tmp_path / "result_9.txt").unlink()
    status, score = scored(cli, tmp_path)
    assert (status, score["rcp_test"], "asks for 10 runs" in str(score)) == (
        1,
        "Skipped: the runs have no mean time.",
        True,
    )


@pytest.mark.slow
def test_a_retired_benchmark_is_known_and_its_published_scale_applies(cli, tmp_path):
    synthetic_logs(tmp_path, 4.5, "retinanet", {"global_batch_size": 256}, runs=5, unit="epoch_num", last=0.35)
    assert "format" not in failed_rules(cli("check", "--json", tmp_path)[1])
    assert scored(cli, tmp_path)[1]["rcp_test"].startswith("Passed. The runs needed 4.5")
    (tmp_path / "scaling.json").write_text('{"scaling_factor": 1.25}')
    assert scored(cli, synthetic_logs(tmp_path, 9000))[1]["minutes"] == 12.5
    (tmp_path / "scaling.json").write_text("{}")
    assert "no positive scaling_factor" in cli("score", tmp_path)[2]


@pytest.mark.slow
def test_a_skipped_test_is_not_passed(cli, tmp_path):
    assert scored(cli, synthetic_logs(tmp_path, 9000, unit="epoch_num"))[1]["rcp_test"].startswith(
        "Skipped: mlperf-logging"
    )
    assert "Not judged" in cli("check", synthetic_logs(tmp_path, 9000, "resnet"))[1]


def test_rounds_that_disagree_give_no_verdict(cli, tmp_path, monkeypatch):
    from reasoning_grpo.tools.review.scoring import convergence

    def harder_in_one_round(benchmark, ruleset, shipped=convergence.official_references):
        references = shipped(benchmark, ruleset)
        for point in references.points if ruleset == "5.0.0" else ():
            point.samples_to_converge = [10 * samples for samples in point.samples_to_converge]
        return references

    monkeypatch.setattr(convergence, "official_references", harder_in_one_round)
    assert scored(cli, synthetic_logs(tmp_path, 9000))[1]["rcp_test"].startswith(
        "Skipped: the logs do not say their round"
    )


@pytest.mark.usefixtures("real_charts")
@pytest.mark.shared_data
def test_the_official_logs(cli, shared_data, tmp_path):
    logs = shared_data / "mlperf_logs"
    out = cli("score", logs)[1]
    assert out.count("Score: none") == 3
    assert all(f"is no score: {minutes} min" in out for minutes in ("161.11", "140.34", "149.52"))
    assert out.count("fail these rules") == out.count("RCP test: Passed") == 3
    keys = [
        "config_filename",
        "eval_samples",
        *(f"lowest_numerical_precision_in_{p}" for p in ("attn", "comm", "linear")),
    ]
    results = json.loads(cli("check", "--json", logs)[1])["results"]
    assert [sorted(finding["rule"] for finding in result["findings"]) for result in results] == [
        [f"mlperf:{k}" for k in keys]
    ] * 18
    assert cli("audit", logs)[0] == cli("rcp", logs, "-o", tmp_path / "rcp.json")[0] == 1
    assert cli("report", logs, "-o", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<svg"), "161.11" in page, "RCP band" in page) == (5, False, True)
