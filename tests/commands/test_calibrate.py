import fcntl
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import CONFIGS
from reasoning_grpo.errors import BadInput, Interrupted
from reasoning_grpo.launch.inputs import Inputs
from reasoning_grpo.models.folders import model_sha256
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Evaluation, read_log
from reasoning_grpo.tools.calibrate.results import _benchmark_text
from reasoning_grpo.tools.calibrate.study import Study, _plan
from reasoning_grpo.tools.calibrate.targets import (
    Untrained,
    propose_first_evaluation,
    propose_target,
    variation_findings,
)
from reasoning_grpo.tools.review.scoring.references import References, shipped_references
from reasoning_grpo.training.learner import Learner
from tests.processes import ROOT


def curve(*accuracies):
    return [Evaluation(100 * place, 0, accuracy) for place, accuracy in enumerate(accuracies, 1)]


def test_the_target_lies_just_past_the_knee_and_every_run_reaches_it():
    curves = [curve(0.3, 0.6, 0.66, 0.5, 0.7, 0.7), curve(0.4, 0.6, 0.645, 0.68, 0.69, 0.72)]
    proposal = propose_target(Untrained(10, 100), curves, [])
    assert (proposal.knee, proposal.target) == (0.6, 0.65)
    held = propose_target(Untrained(10, 100), curves, [curve(0.57, 0.5)])
    assert (held.target, "below the knee" in held.describe()) == (0.57, True)
    assert propose_target(Untrained(0, 100), [curve(1), curve(0.9, 0.9, 0.9)], []).target == 0.9  # one ended early


def test_the_first_evaluation_is_the_earliest_from_which_the_samples_hardly_vary():
    curves = [curve(0.7, 0.7, 0.7, 0.7), curve(0.1, 0.7, 0.7, 0.7), curve(0.1, 0.1, 0.7, 0.7)]
    assert propose_first_evaluation(0.6, 100, curves, []) == 300
    assert propose_first_evaluation(0.6, 100, curves, [curve(0.1, 0.7, 0.1, 0.1)]) == 200  # that run must still pass
    dipping = [curve(0.1, 0.7, 0.7, 0.7), curve(0.1, 0.1, 0.1, 0.1, 0.7), curve(0.1, 0.7, 0.1, 0.7)]
    assert propose_first_evaluation(0.6, 100, dipping, []) == 400  # none meets the aim, and this varies least
    stored = References.read(CONFIGS / "earlier_rules/2/tiny.json").points[1].samples_to_converge
    staying = [[Evaluation(count, 0, count >= needed) for count in range(128, 640, 64)] for needed in stored]
    assert propose_first_evaluation(0.6, 64, staying, []) == load_config("tiny").eval.first_samples


@pytest.mark.parametrize(
    ("samples", "is_proposed", "statuses"),
    [
        ([100, 102, 104], True, []),
        ([100, 108, 116], True, ["warning"]),
        ([100, 120, 140], True, ["failed"]),
        ([100, 120, 140], False, ["warning"]),
    ],
)
def test_a_proposal_that_misses_its_criterion_does_not_pass_silently(samples, is_proposed, statuses):
    assert [finding.status for finding in variation_findings(samples, is_proposed)] == statuses


def test_the_rate_and_the_steps_follow_the_batch(tmp_path):
    runs = _plan(load_config("tiny"), Study(3, 3, [4, 64], None), 0.6, tmp_path)[:3]
    assert [(run.config.prompts_per_step, run.config.max_steps) for run in runs] == [(8, 48), (4, 96), (64, 48)]
    assert [run.config.optimizer.learning_rate / 2e-5 for run in runs] == pytest.approx([1, 0.5**0.5, 8**0.5])
    with pytest.raises(BadInput, match="--prompts 1: prompts_per_step is 1, outside"):
        _plan(load_config("tiny"), Study(3, 3, [1], None), 0.6, tmp_path)


def test_gsm8ks_target_is_clear_of_the_published_accuracy_of_its_model():
    untrained = Untrained(round(0.732 * 1319), 1319)
    with pytest.raises(BadInput, match=r"Choose one above 0\.769"):
        untrained.require_clear_of(0.76)
    untrained.require_clear_of(load_config("gsm8k").eval.target)
    Untrained(round(0.496 * 1319), 1319).require_clear_of(load_config("gsm8k_small").eval.target)
    assert Untrained(0, 13).floor > 1 / 13


def test_a_hub_model_is_pinned_to_the_commit_that_ran(models, tmp_path):
    inputs = Inputs(
        shutil.copytree(models(), tmp_path / "snapshots" / ("a" * 40)),
        RunFolder(ROOT / "tests/stored/release_3/run").data,
    )
    (tmp_path / "pinned.yaml").write_text(_benchmark_text(load_config("gsm8k"), inputs, Untrained(1, 2), 0.8))
    model = load_config(str(tmp_path / "pinned.yaml"), ["division=open"]).model
    assert (model.revision, model.sha256) == ("a" * 40, model_sha256(models()))


@pytest.mark.slow
def test_a_calibration_is_interrupted_shared_finished_and_used(quick_cli, benchmark_file, tmp_path, monkeypatch):
    root, updates, seeds = tmp_path / "calibration", itertools.count(1), itertools.count(1)
    settings = [benchmark_file, "seed=null", "max_steps=12", "--seeds=3", "--other-seeds=3", "--prompts=8"]
    settings = ["calibrate", *settings, "optimizer.learning_rate=0.0005", f"output_dir={root}"]
    monkeypatch.setattr("reasoning_grpo.launch.inputs.secrets.randbits", lambda bits: next(seeds))

    def interrupted(self, step, groups, probes, update=Learner.update):
        if step == 2 and next(updates) == 2:
            raise Interrupted("Stopped by SIGINT.")
        return update(self, step, groups, probes)

    monkeypatch.setattr(Learner, "update", interrupted)
    status, out, err = quick_cli(*settings, "--target=0.1")
    assert (status, "three standard errors" in err, (root / "runs").exists()) == (2, True, False), out + err
    status, out, err = quick_cli(*settings)
    assert (status, "the other 5 runs take about" in out, f"output_dir={root}" in err) == (3, True, True), out + err
    first, seed = (root / "runs/gbs16/run_0/result.txt").read_bytes(), read_log(root / "runs/gbs32/run_0").value("seed")
    assert "the recipe changed" in quick_cli(*settings, "loss.clip_low=0.1")[2]

    with (root / "runs/gbs16/.run_2.lock").open("w") as another_process, monkeypatch.context() as patch:
        fcntl.flock(another_process, fcntl.LOCK_EX)
        in_flux = RunFolder(root / "runs/gbs16/run_2")  # what it holds cannot be read just now
        shutil.copytree(root / "runs/gbs16/run_0/data", in_flux.data.folder)
        in_flux.config.touch()

        def killed_once_it_is_waited_for(descriptor, how, flock=fcntl.flock):
            if how == fcntl.LOCK_EX and os.path.samestat(os.fstat(descriptor), Path(another_process.name).stat()):
                another_process.close()
                shutil.rmtree(in_flux.path)
            flock(descriptor, how)

        patch.setattr(fcntl, "flock", killed_once_it_is_waited_for)
        status, out, err = quick_cli(*settings)
    assert out.partition("making the last 1 runs")[2].count(", at batch ") == 1, out + err
    assert (status, "error [variation]" in out, "not fit for the closed division" in out) == (1, True, True)
    assert ("Proposed target" in out, "Proposed first evaluation" in out) == (True, True)
    assert ("the best accuracy in" in out, "missed" in out, "Check: FAILED" in out) == (True, False, False)
    assert (root / "rcp_logs/gbs16/result_0.txt").read_bytes() == first
    assert read_log(root / "rcp_logs/gbs32/result_0.txt").value("seed") == seed

    config, references = load_config(str(root / "sevens.yaml")), References.read(root / "sevens.json")
    assert (config.eval.provisional, config.data.eval_sha256) == (False, references.identity["eval_data_sha256"])
    assert [(point.global_batch_size, len(point.seeds)) for point in references.points] == [(16, 3), (32, 3)]
    fresh = [root / "sevens.yaml", "system.engine=transformers", "max_steps=40", f"output_dir={tmp_path / 'fresh'}"]
    assert quick_cli("run", *fresh)[0] == 0
    assert references.mismatches(read_log(tmp_path / "fresh")) == []
    with monkeypatch.context() as patch:
        patch.setenv("REASONING_GRPO_BENCHMARKS", str(root))
        assert quick_cli("run", "sevens", *fresh[1:3], f"output_dir={tmp_path / 'closed'}")[0] == 0
        assert shipped_references(read_log(tmp_path / "closed")) == references
        assert quick_cli("review", tmp_path / "closed")[0] == 0

    status, out, _ = quick_cli(*settings, "--target=0.4")  # from the same runs
    assert (status, ", at batch " in out) == ("error [variation]" in out, False)
    assert json.loads((root / "sevens.json").read_text())["points"][0]["config"]["eval.target"] == 0.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["seed=1"], "Leave out seed"),
        (["seed=null", "--target=60"], "--target is an accuracy"),
        (["seed=null", "max_steps=1"], "No evaluation is due"),
        (["seed=null"], "never overwritten"),
    ],
)
def test_bad_input_starts_no_run(cli, benchmark_file, tmp_path, settings, message):
    (tmp_path / "mine.txt").touch()
    status, _, err = cli("calibrate", benchmark_file, *settings, f"output_dir={tmp_path}")
    assert (status, message in err, len(list(tmp_path.iterdir()))) == (2, True, 1), err


def test_a_shipped_benchmark_is_calibrated_under_its_own_name(tmp_path, monkeypatch):
    model, data = CONFIGS / "models/reasoning-grpo/puzzle", RunFolder(ROOT / "tests/stored/release_3/run").data
    shipped, longer = load_config("gsm8k"), load_config("gsm8k", ["max_steps=999"])
    (tmp_path / "gsm8k.yaml").write_text(_benchmark_text(longer, Inputs(model, data), Untrained(1, 2), 0.79))
    monkeypatch.setenv("REASONING_GRPO_BENCHMARKS", str(tmp_path))
    config = load_config("gsm8k")
    assert (config.eval.target, config.eval.provisional, config.max_steps) == (0.79, False, shipped.max_steps)
    assert (config.model.sha256, config.model.revision) == (model_sha256(model), shipped.model.revision)


@pytest.fixture
def measured(tmp_path):
    """A result of `bench`, edited to stand for 36 s per step of deepscaler on 10 devices."""
    result = json.loads((ROOT / "tests/stored/release_3/bench.json").read_text())
    config = load_config("deepscaler")
    result |= {"model": config.model.name, "config": config.values(), "step_seconds": 36.0, "devices": 10}
    (tmp_path / "bench.json").write_text(json.dumps(result))
    return config


@pytest.mark.slow
def test_a_dry_run_and_a_plan_price_the_same_runs(cli, measured, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hours = json.loads(cli("plan", "deepscaler", "system=8xh100", "--bench", tmp_path, "--json")[1])["device_hours"]
    first, last = measured.next_evaluation(after=0) / 10, measured.max_steps / 10
    assert hours["run"] == pytest.approx({"least": first, "most": last})
    assert hours["submission"]["least"] == pytest.approx(3 * first)
    assert hours["calibration"] == pytest.approx({"least": 40 * last, "most": 40 * last}, rel=0.01)
    status, out, _ = cli("calibrate", "deepscaler", "--dry-run", "--bench", tmp_path, "output_dir=runs")
    assert (status, f"40 runs, and {hours['calibration']['most']:,.0f} device-hours" in out) == (0, True), out
    assert [line.split()[0] for line in out.splitlines()[1:4]] == ["10", "20", "10"]
    assert "an estimated step time" in cli("calibrate", "deepscaler", "system=8xh100", "--dry-run")[1]
    assert "measured other work: model.name" in cli("plan", "gsm8k", "--bench", tmp_path)[2]
    assert "Add --dry-run" in cli("calibrate", "deepscaler", "--bench", tmp_path)[2]
    assert [path.name for path in tmp_path.iterdir()] == ["bench.json"]
