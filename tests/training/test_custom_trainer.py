"""The example trainer in the place of ours, and trainers that break the protocol."""

import json
import shutil

import pytest
import torch

from reasoning_grpo.models.weights import checkpoint_tensors
from reasoning_grpo.output.log import read_log
from tests import comparing, plain
from tests.miniature import SEGMENTED
from tests.processes import ROOT, command
from tests.replay import forgeries

EXAMPLE = "examples.plain_trainer:PlainTrainer"
PLAIN, FAULTY = f"system.trainer={EXAMPLE}", "system.trainer=tests.training.faulty_trainers"


@pytest.fixture
def run(quick_cli, benchmark_file, tmp_path):
    def make(name, *settings):
        status, _, err = quick_cli("run", benchmark_file, *settings, f"output_dir={tmp_path / name}")
        assert status in (0, 1), err
        return tmp_path / name

    return make


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_on_two_ranks_it_gives_our_trainers_run_on_one(quick_cli, benchmark_file, finished_run, tmp_path):
    process = command("run", benchmark_file, PLAIN, "system.ranks=2", f"output_dir={tmp_path}", cwd=ROOT)
    assert process.returncode == 0, process.stderr
    comparing.assert_equal_up_to_rounding(tmp_path, finished_run[0])
    assert [read_log(tmp_path).value(key) for key in ("system.trainer", "weight_shards")] == [EXAMPLE, 1]
    assert [quick_cli(name, tmp_path)[0] for name in ("check", "audit")] == [0, 0]
    assert quick_cli("replay", tmp_path, "system.ranks=1")[0] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_it_feeds_separate_workers_its_experts_in_segments_and_resumes(
    quick_cli, run, benchmark_file, models, tmp_path
):
    settings = [*SEGMENTED, "rollout.max_lag=3", f"model.name={models('mixtral')}", "system.checkpoint_last=true"]
    settings += ["loss.kl_weight=0.1", "optimizer.updates_per_step=2", "system.sync_bucket_mib=0.05", "seed=7"]
    apart = [PLAIN, "system.ranks=3", "system.rollout_ranks=1", f"output_dir={tmp_path / 'own'}"]
    process = command("run", benchmark_file, *settings, *apart, "max_steps=4", cwd=ROOT)
    assert process.returncode == 1, process.stderr
    own, ours = run("own", *settings, PLAIN, "max_steps=6", "resume=true"), run("ours", *settings, "max_steps=6")
    assert (read_log(own).value("resumed_from_step"), comparing.metrics(own)[3]["lag_gap"] > 1e-3) == (4, True)
    comparing.assert_equal_up_to_rounding(own, ours)
    assert quick_cli("replay", own)[0] == 0


@pytest.mark.slow
def test_it_resumes_to_the_same_bits_and_is_exported(quick_cli, run, benchmark_file, tmp_path):
    settings = [PLAIN, "system.checkpoint_every=1", "resume=true"]
    for steps in (2, 4):
        parts = run("parts", *settings, f"max_steps={steps}")
    comparing.assert_identical(parts, run("whole", *settings, "max_steps=4"))
    assert quick_cli("export", parts, tmp_path / "model")[0] == 0
    exported = checkpoint_tensors(plain.load(tmp_path / "model"))
    torch.testing.assert_close(exported, comparing.last_weights(parts), atol=0, rtol=0)

    status, _, err = quick_cli("export", parts / "checkpoints/step_000003", tmp_path / "earlier")
    assert (status, "Let the run end" in err) == (2, True), err
    status, _, err = quick_cli("run", benchmark_file, *settings[1:], f"output_dir={parts}")
    assert (status, "the trainer changed" in err) == (2, True), err


def test_weights_may_come_in_any_order_and_the_log_takes_its_parallelism(run):
    log = read_log(run("run", f"{FAULTY}:Unordered", "max_steps=2"))
    assert (log.value("tensor_parallelism"), len(log.all("tracked_stats"))) == (4, 2)


@pytest.mark.slow
def test_the_logged_loss_is_the_trainers_own_if_it_gives_one(run):
    losses = {
        name: [row["loss"] for row in comparing.metrics(run(name, trainer, "max_steps=2"))]
        for name, trainer in (("own", f"{FAULTY}:OwnLoss"), ("none", f"{FAULTY}:WithoutMetrics"), ("example", PLAIN))
    }
    assert losses["own"] == [7.5, 7.5]
    assert losses["none"] == pytest.approx(losses["example"], abs=1e-6)
    assert any(abs(loss) > 1e-3 for loss in losses["none"])


@pytest.mark.slow
def test_replay_judges_a_trainer_that_the_reviewer_names(quick_cli, run):
    def first_false(folder, trainer):
        reply = json.loads(quick_cli("replay", folder, trainer, "--json")[1].splitlines()[-1])
        return reply["first_false_step"], {one["rule"] for one in reply["findings"] if one["severity"] == "error"}

    honest = run("honest", "max_steps=4", "rollout.temperature=0.7")
    assert first_false(honest, PLAIN) == (None, set())
    step, rules = first_false(honest, f"{FAULTY}:Cold")
    assert (step, "logprob_gap" in rules) == (1, True)
    edited = run("edited", "max_steps=2", forgeries.plugged_in(forgeries.WritingIntoAGreedyEvaluation))
    assert first_false(edited, PLAIN) == (2, {"greedy_shortfall"})


@pytest.mark.slow
def test_bench_and_tune_run_it(quick_cli, benchmark_file, tmp_path, monkeypatch):
    results = []
    for name in ("fsdp", EXAMPLE):
        settings = [f"system.trainer={name}", "--steps=1", "--random-weights", f"output_dir={tmp_path / name}"]
        assert quick_cli("bench", benchmark_file, *settings)[0] == 0
        assert json.loads((tmp_path / name / "bench.json").read_text())["trainer"] == name
        results.append([row["grad_norm"] for row in comparing.metrics(tmp_path / name)])
    assert results[1] == pytest.approx(results[0], rel=1e-3)

    monkeypatch.setattr("reasoning_grpo.tools.bench.search.is_faster", lambda *_: True)
    for name, status in ((f"{FAULTY}:AveragingMicroBatches", 1), (PLAIN, 0)):
        tried = [f"{name},fsdp", "system.micro_batch_tokens=100", "--steps=1", "-o", tmp_path / "best.yaml"]
        assert quick_cli("tune", benchmark_file, *tried)[0] == status
    assert EXAMPLE in (tmp_path / "best.yaml").read_text()


@pytest.mark.slow
def test_no_log_and_no_stored_config_gets_a_trainer_imported(quick_cli, run, tmp_path, monkeypatch):
    folder = shutil.copytree(run("run", PLAIN, "max_steps=2", "system.checkpoint_last=true"), tmp_path / "sent")
    for path in (folder / "result.txt", folder / "config.yaml", *folder.glob("checkpoints/*/checkpoint.json")):
        path.write_text(path.read_text().replace(EXAMPLE, "their_code:Trainer"))
    (tmp_path / "their_code.py").write_text("import pathlib\npathlib.Path(__file__).with_name('imported').touch()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    for arguments in (["audit"], ["replay"], ["export", tmp_path / "model"]):
        assert quick_cli(arguments[0], folder, *arguments[1:])[0] == 0
    for name in ("run", "bench", "doctor", "tune", "calibrate"):
        status, _, err = quick_cli(name, folder / "config.yaml")
        assert (status, "If you trust it, add system.trainer=their_code:Trainer" in err) == (2, True), err
    assert quick_cli("evaluate", folder / "config.yaml")[0] == 0
    assert not (tmp_path / "imported").exists()
    quick_cli("run", folder / "config.yaml", "system.trainer=their_code:Trainer")
    assert (tmp_path / "imported").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ("system.trainer=nowhere:Trainer", "cannot import nowhere:Trainer (ModuleNotFoundError"),
        ("system.trainer=fsdp2", "Did you mean fsdp?"),
        (f"{FAULTY}:Unsaved", "lacks save, load"),
        ("system.trainer=tests.rollout.faulty_engines:Late", "lacks score, forward_backward"),
        (f"{FAULTY}:Padded", "the result of `score` has the shape [1, "),
        (f"{FAULTY}:Untyped", "must return a Gradient"),
        (f"{FAULTY}:Transposed", "down_proj.weight has the shape [96, 64], where [64, 96] is needed"),
        (f"{FAULTY}:ShardedWithAGap", "rank 0's shard of model.embed_tokens.weight has the shape [31, 64]"),
        (f"{FAULTY}:Incomplete", "gives no model.norm.weight"),
    ],
)
def test_a_breach_is_named_before_the_clock_starts(quick_cli, benchmark_file, tmp_path, trainer, message):
    status, _, err = quick_cli("run", benchmark_file, trainer, f"output_dir={tmp_path}")
    assert (status, message in err) == (2, True), err
    assert not any("run_start" in path.read_text() for path in tmp_path.glob("result.txt"))
