"""What a run's folder keeps beside its results."""

import json
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reasoning_grpo import __version__
from reasoning_grpo.config import load_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from reasoning_grpo.output.trackers import Trackers
from tests import plain
from tests.miniature import read_rows
from tests.processes import ROOT, command


def test_the_console_and_the_versions_are_kept(finished_run):
    folder, process = finished_run
    console = (folder / "console.txt").read_text()
    assert all(line in console for line in process.stdout.splitlines())
    versions = json.loads((folder / "versions.json").read_text())
    assert (versions["reasoning_grpo"], "driver" in versions) == (__version__, True)
    assert torch.__version__.startswith(versions["packages"]["torch"])


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_traceback_is_kept_even_where_the_message_spares_the_user(benchmark_file, tmp_path):
    engine = "system.engine=tests.rollout.faulty_engines:Oversized"
    process = command("run", benchmark_file, engine, f"output_dir={tmp_path}", cwd=ROOT)
    assert (process.returncode, "Traceback" in process.stderr) == (3, False)
    assert "error: Rank 0 ran out of memory" in (tmp_path / "console.txt").read_text()
    assert "torch.empty(2**50)" in (tmp_path / "traceback.txt").read_text()


def test_a_run_logs_and_draws_its_speed(finished_run):
    folder, _ = finished_run
    for event in read_log(folder).all("tracked_stats"):
        assert event.value["training_mfu_of_peak"] * 2 == pytest.approx(
            event.value["training_mfu"] * event.value["matmul_tflops"]
        )
        assert event.value["tokens_per_second_per_device"] > 0
    assert "Throughput (tokens/s per device)" in (folder / "report.html").read_text()


def test_tensorboard_gets_every_step(finished_run):
    folder, _ = finished_run
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("reward")
    rows = read_rows(folder / "metrics.jsonl")
    assert [one.step for one in events] == [row["step"] for row in rows]
    assert [one.value for one in events] == pytest.approx([row["reward"] for row in rows])


def test_wandb_gets_every_step(finished_run):
    folder, _ = finished_run
    (stored,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(
        repr(row["grad_norm"]).encode() in stored.read_bytes() for row in read_rows(folder / "metrics.jsonl")[:3]
    )


def test_a_tracker_that_fails_is_refused_at_the_start_and_dropped_later(tmp_path, monkeypatch, capsys):
    config = load_config("tiny", ["system.trackers=tensorboard"])
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="tensorboard did not start"):
        Trackers(config, RunFolder(tmp_path / "file"))
    trackers = Trackers(config, RunFolder(tmp_path))
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_, **__: 1 / 0)
    for step in (1, 2):
        trackers.log(step, {"reward": 1.0})
    assert capsys.readouterr().err.count("The run goes on without it") == 1


def test_the_entropy_is_near_that_of_the_model(finished_run, models):
    logits = plain.load(models())(torch.randint(4, 20, (64, 12), generator=torch.Generator().manual_seed(0))).logits
    exact = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    rows = read_rows(finished_run[0] / "metrics.jsonl")
    assert rows[0]["entropy"] == pytest.approx(exact, abs=0.1)
    assert rows[0]["sampling_kl"] < 1e-9


@pytest.mark.slow
def test_a_report_labels_runs_by_the_keys_in_which_they_differ(quick_cli, benchmark_file, tmp_path):
    for rate in (0.001, 0.002):
        quick_cli(
            "run",
            benchmark_file,
            "max_steps=1",
            f"optimizer.learning_rate={rate}",
            f"output_dir={tmp_path / str(rate)}",
        )
    assert quick_cli("report", tmp_path, "-o", tmp_path / "page.html")[0] == 0
    labels = re.findall(r"<strong>(.*?)</strong>: <code>(.*?)</code>", (tmp_path / "page.html").read_text())
    assert labels == [(str(rate), f"optimizer.learning_rate={rate}") for rate in (0.001, 0.002)]
