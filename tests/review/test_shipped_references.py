"""The shipped RCPs and their logs, against today's rules and recipes."""

import json
from statistics import fmean, stdev

import pytest
import yaml

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import CONFIGS, shipped
from reasoning_grpo.tools.calibrate.rcps import build_references
from reasoning_grpo.tools.review.rules.run_rules import PROBLEM_COUNTS
from reasoning_grpo.tools.review.run_sets import find_run_sets
from reasoning_grpo.tools.review.scoring.references import References
from tests.processes import ROOT

CALIBRATED = [name for name in shipped("benchmarks") if not load_config(name).eval.provisional]


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", CALIBRATED)
def test_a_final_target_has_references_that_follow_from_passing_logs(cli, benchmark):
    folder, stored = ROOT / "rcp_logs" / benchmark, References.read(CONFIGS / "rcps" / f"{benchmark}.json")
    logs = [log for runs in find_run_sets([folder]) for log in runs.logs]
    assert cli("check", folder)[0] == 0
    assert {log.value("submission_division") for log in logs} == {"closed"}
    assert not any(stored.mismatches(log) for log in logs)
    assert not stored.shortcomings()
    rebuilt, _ = build_references(logs, target=None)
    assert [(point.global_batch_size, point.seeds, point.samples_to_converge) for point in rebuilt.points] == [
        (point.global_batch_size, point.seeds, point.samples_to_converge) for point in stored.points
    ]
    # The first evaluation is late enough for scores to repeat.
    batch = load_config(benchmark).samples_per_step
    (needed,) = (point.samples_to_converge for point in stored.points if point.global_batch_size == batch)
    assert len(needed) >= 20
    assert stdev(needed) / fmean(needed) <= 0.1
    scores = json.loads(cli("score", "--json", folder)[1])["scores"]
    assert [score["rcp_test"].split(".")[0] for score in scores] == ["Passed"] * len(stored.points)


def test_every_pinned_hash_has_its_count():
    data = [load_config(name).data for name in shipped("benchmarks")]
    pins = {pin for source in data for pin in (source.train_sha256, source.eval_sha256) if pin}
    assert pins == yaml.safe_load(PROBLEM_COUNTS.read_bytes()).keys()
