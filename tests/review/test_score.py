"""Scores, the RCP test, and making RCPs."""

import json
import math
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlperf_logging.result_summarizer.result_summarizer import _compute_olympic_average

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.run_sets import olympic_mean
from reasoning_grpo.tools.review.scoring.convergence import judge_convergence
from reasoning_grpo.tools.review.scoring.references import Point, References
from tests.processes import ROOT
from tests.tampering import declare, failed_rules, rewrite, set_event

SPREAD = [-20, -10, 0, 0, 10, 20]


def references(**means):
    points = [
        Point(global_batch_size=int(name[1:]), samples_to_converge=[mean + off for off in SPREAD])
        for name, mean in means.items()
    ]
    return References(format_version=1, benchmark="any", points=points)


@given(st.lists(st.floats(1, 1000), min_size=3, max_size=10), st.booleans())
def test_the_olympic_mean_is_mlperfs(times, one_missed):
    expected = _compute_olympic_average(list(times), int(one_missed), 1)
    assert olympic_mean(times + [math.inf] * one_missed) == pytest.approx(expected)


# By hand: the deviation is 12.91, so the limit is t(0.95, 3) × 12.91 × √(1/4 + 1/1) = 34.0 under the mean.
# Interpolated, six runs are assumed: t(0.95, 5) × 12.91 × √(1/6 + 1/1) = 28.1.
@pytest.mark.parametrize(
    ("batch", "middle", "passed", "scale"),
    [
        (32, 200, True, 1),
        (32, 500, True, 1),
        (32, 167, True, 200 / 167),
        (32, 165, False, 1),
        (48, 223, True, 250 / 223),
        (48, 221, False, 1),
        (16, 180, True, 200 / 180),
        (16, 100, False, 1),
        (256, 5000, False, 1),
    ],
)
def test_the_rcp_test(batch, middle, passed, scale):
    result = judge_convergence(references(b32=200, b64=300, b128=600), batch, [1, middle, math.inf], runs=3)
    assert (result.passed, result.scale) == (passed, pytest.approx(scale))


@pytest.mark.parametrize("runs", [3, 5, 10])
@pytest.mark.parametrize("batch", [32, 40])
def test_references_that_do_not_vary(runs, batch):
    points = [Point(global_batch_size=size, samples_to_converge=[448] * 20) for size in (32, 48)]
    constant = References(format_version=1, benchmark="any", points=points)
    results = [judge_convergence(constant, batch, [samples] * runs, runs) for samples in (384, 448, 512)]
    assert [(result.passed, result.scale) for result in results] == [(False, 1), (True, 1), (True, 1)]


def test_more_runs_must_come_nearer_the_reference_and_a_pruned_point_is_named():
    assert judge_convergence(references(b32=200), 32, [175] * 10, runs=3).passed
    assert not judge_convergence(references(b32=200), 32, [175] * 10, runs=10).passed
    explanation = judge_convergence(references(b16=250, b32=200), 16, [250] * 3, runs=3).explanation
    assert "larger batch 32 (the RCP at this batch size is pruned) needs 200" in explanation


@pytest.mark.slow
@pytest.mark.usefixtures("real_charts")
def test_references_from_runs_score_those_runs(cli, submission, tmp_path):
    file, logs = tmp_path / "rcp.json", [read_log(submission / f"run_{number}") for number in range(3)]
    status, out, _ = cli("rcp", submission, "-o", file)
    assert (status, "coefficient of variation" in out, "Too few for MLPerf" in out) == (0, True, True)
    assert "RCP band" in file.with_suffix(".html").read_text()
    stored = json.loads(file.read_text())
    (point,) = stored["points"]
    assert point["samples_to_converge"] == [log.first("run_stop").metadata["samples_count"] for log in logs]
    assert (point["seeds"], point["config"]["optimizer.learning_rate"]) == ([log.value("seed") for log in logs], 0.0003)

    def score(**changes):
        file.write_text(json.dumps(stored | {"points": [point | changes]}))
        status, out, _ = cli("score", "--json", "--rcp", file, submission)
        return status, json.loads(out)["scores"][0]

    middle, minutes = sorted(point["samples_to_converge"])[1], sorted(log.seconds / 60 for log in logs)[1]
    assert score()[1]["minutes"] == pytest.approx(minutes)
    slower = [middle + 10 + off for off in SPREAD]
    assert score(samples_to_converge=slower)[1]["minutes"] == pytest.approx(minutes * fmean(slower) / middle)
    each = fmean(log.seconds / 60 / log.curve()[-1].samples for log in logs)
    assert score(samples_to_converge=slower)[1]["luck_free_minutes"] == pytest.approx(each * fmean(slower))
    status, result = score(samples_to_converge=[10 * middle] * 6)
    assert (status, result["minutes"], result["interval_95"], result["luck_free_minutes"]) == (1, None, None, None)
    status, result = score(config=point["config"] | {"loss.clip_low": 0.1})
    assert (status, "differs in: loss.clip_low" in str(result)) == (1, True)


@pytest.mark.slow
def test_a_target_is_chosen_from_finished_curves(cli, submission, tmp_path):
    (point,) = json.loads(cli("rcp", "--json", "--target=0.3", submission, "-o", tmp_path / "a.json")[1])["points"]
    curves = [read_log(submission / f"run_{number}").curve() for number in range(3)]
    assert point["samples"] == [
        next(evaluation.samples for evaluation in curve if evaluation.accuracy >= 0.3) for curve in curves
    ]
    assert References.read(tmp_path / "a.json").points[0].config["eval.target"] == 0.3


def resumed(events):
    events.insert(1, events[0] | {"key": "resumed_from_step", "value": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "options", "rule"),
    [
        (
            lambda log: declare(log.with_name("run_0"), "seed", read_log(log.with_name("run_1")).value("seed")),
            [],
            "seeds",
        ),
        (lambda log: declare(log.with_name("run_0"), "opt_base_learning_rate", 0.0004), [], "hyperparameters"),
        (lambda log: set_event(log, "eval_accuracy", -1, value=12 / 13), ["--target=1"], "target"),
        (lambda log: set_event(log, "opt_name", value="sgd"), [], "mlperf:opt_name"),
        (lambda log: rewrite(log, resumed), [], "resumed"),
        (lambda log: log.unlink(), [], "runs"),
    ],
)
def test_no_references_come_of_unfit_runs(cli, submission, tmp_path, tamper, options, rule):
    tamper(submission / "result_0.txt")
    status, out, _ = cli("rcp", "--json", *options, submission, "-o", tmp_path / "rcp.json")
    assert (status, rule in failed_rules(out)) == (1, True), out
    assert not (tmp_path / "rcp.json").exists()
    assert (tmp_path / "rcp.html").exists()


@pytest.mark.slow
def test_loose_runs_are_scored_by_the_same_rules(cli, submission):
    loose = [submission / f"run_{number}" for number in range(3)]
    assert cli("score", *loose)[0] == 0
    assert failed_rules(cli("score", "--json", loose[0], loose[1], loose[1])[1]) == {"runs"}
    set_event(loose[0] / "result.txt", "seed", value=read_log(loose[1]).value("seed"))
    assert failed_rules(cli("score", "--json", *loose)[1]) == {"seeds", "review"}


def rcp_text(samples):
    points = [{"global_batch_size": size, "samples_to_converge": counts} for size, counts in enumerate(samples, 1)]
    return json.dumps({"format_version": 1, "benchmark": "sevens", "points": points})


def test_an_mlperf_set_in_which_one_run_missed_has_a_score(cli):
    folder = ROOT / "tests/cases/files/mlperf_one_run_missed"
    status, out, _ = cli("score", folder)
    assert (status, "Score: 64.00 minutes" in out) == (0, True), out
    assert failed_rules(cli("check", "--json", folder / "result_2.txt")[1]) == {"missed"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an RCP file"),
        ('{"format_version": 2}', "Upgrade it"),
        (rcp_text([[10**400] * 3]), "samples_to_converge.0: Input should be less"),
        (rcp_text([[100] * 3] * 3000), "at most 64"),
    ],
    ids=range(4),
)
def test_a_bad_rcp_file_is_named(cli, submission, tmp_path, text, message):
    (tmp_path / "rcp.json").write_text(text)
    status, _, err = cli("score", "--rcp", tmp_path / "rcp.json", submission)
    assert (status, message in err) == (2, True)
    assert "already exists" in cli("rcp", submission, "-o", tmp_path / "rcp.json")[2]
    assert "--target is an accuracy" in cli("rcp", submission, "--target=60", "-o", tmp_path / "new.json")[2]
