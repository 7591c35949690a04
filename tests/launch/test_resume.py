import json
import os
import random
import resource
import shutil
import sys

import psutil
import pytest
import torch

from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from tests import comparing
from tests.miniature import read_rows, write_rows
from tests.processes import DEADLINE, command, kill_all, running

SAVING = "system.checkpoint_every=2"


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_kill_9_in_the_middle_of_a_save(quick_cli, finished_run, benchmark_file, tmp_path):
    killed, copy = tmp_path / "killed", tmp_path / "copy"
    with running("run", benchmark_file, SAVING, f"output_dir={killed}", until="Checkpoint") as (launcher, ranks):
        while not any(killed.glob("checkpoints/unfinished/*.distcp")):
            assert launcher.poll() is None
        kill_all(launcher, ranks)
    assert not read_log(killed).succeeded
    shutil.copytree(killed, copy)

    status, out, err = quick_cli("run", benchmark_file, SAVING, "resume=true", f"output_dir={killed}")
    assert (status, "Resuming after step" in out, "[resumed]" in out) == (0, True, True), err
    comparing.assert_identical(killed, finished_run[0])
    assert read_log(killed).value("resumed_from_step") >= 2
    assert read_log(killed / "attempt_1.txt").first("run_start")
    assert len(list((killed / "checkpoints").iterdir())) == 2
    assert quick_cli("audit", killed)[0] == 0

    process = command("run", copy / "config.yaml", "system.ranks=2", "resume=true", f"output_dir={copy}")
    assert process.returncode == 0, process.stderr
    comparing.assert_equal_up_to_rounding(copy, finished_run[0])
    torch.testing.assert_close(comparing.last_weights(copy), comparing.last_weights(killed), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_kill_at_any_moment(quick_cli, benchmark_file, tmp_path, lag):
    """The folder is copied as a kill would leave it, before each change to a file."""
    unbroken, moments, watching = tmp_path / "unbroken", [], [True]

    def watch(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[2] & os.O_CREAT)
        if watching and changes and unbroken.exists():
            watching.pop()
            moments.append((event, shutil.copytree(unbroken, tmp_path / str(len(moments)))))
            watching.append(True)

    # 47 problems make step 1 end on the boundary of a pass. The KL term needs the starting model back.
    settings = [benchmark_file, "system.checkpoint_every=1", "system.checkpoints_kept=1", f"rollout.max_lag={lag}"]
    settings += ["max_steps=3", "prompts_per_step=47", "selection.candidates=16", "optimizer.warmup_steps=3"]
    settings += ["loss.kl_weight=0.1", "eval.target=1"]
    sys.addaudithook(watch)
    try:
        assert quick_cli("run", *settings, f"output_dir={unbroken}")[0] == 1
    finally:
        watching.clear()
    near_saves = [folder for event, folder in moments if event != "open"]
    chosen = [
        *random.Random(lag).sample(near_saves, 4),
        *(folder for _, folder in random.Random(lag).sample(moments, 2)),
    ]
    for folder in dict.fromkeys([moments[1][1], *chosen, moments[-1][1]]):
        status, _, err = quick_cli("run", *settings, "resume=true", f"output_dir={folder}")
        assert status == 1, err
        comparing.assert_identical(folder, unbroken)


@pytest.mark.slow
def test_a_checkpoint_from_before_any_update(quick_cli, benchmark_file, tmp_path):
    """This seed draws no right answer in step 1, so Adam has no state yet."""
    settings = [benchmark_file, "seed=1", "selection.candidates=16", "prompts_per_step=2", "eval.every_samples=8"]
    quick_cli("run", *settings, "system.checkpoint_every=99", "max_steps=6", f"output_dir={tmp_path / 'whole'}")
    for steps in (1, 6):
        quick_cli("run", *settings, SAVING, f"max_steps={steps}", "resume=true", f"output_dir={tmp_path / 'parts'}")
    tokens = [row["loss_tokens"] for row in comparing.metrics(tmp_path / "whole")]
    assert (tokens[0], any(tokens)) == (0, True)
    comparing.assert_identical(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_sigterm_saves_first_and_only_loopback_listens(quick_cli, benchmark_file, tmp_path):
    endless = [benchmark_file, "system.checkpoint_every=9999", "eval.first_samples=9999999", f"output_dir={tmp_path}"]
    with running("run", *endless, "max_steps=9000", "system.ranks=2", "system.rollout_ranks=1") as (launcher, ranks):
        sockets = [one for pid in (launcher.pid, *ranks) for one in psutil.Process(pid).net_connections()]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        status, _, err = quick_cli("run", *endless, "resume=true")
        assert (status, "still going" in err) == (2, True)
        launcher.terminate()
        _, err = launcher.communicate(timeout=DEADLINE)
    steps = len(read_rows(tmp_path / "metrics.jsonl"))
    assert launcher.returncode == 3
    assert f"after a checkpoint of step {steps}." in err
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step_{steps:06}"]
    assert read_log(tmp_path).first("run_stop").metadata["status"] == "aborted"


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_full_disk_stops_the_run_and_spares_the_last_checkpoint(quick_cli, benchmark_file, finished_run, tmp_path):
    settings = [benchmark_file, SAVING, "resume=true", f"output_dir={tmp_path}"]
    quick_cli("run", *settings, "max_steps=2")
    room = 400_000  # for any file but a checkpoint's
    process = command("run", *settings, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert process.returncode == 3
    assert "checkpoint of step 4 could not be written" in process.stderr
    assert "Traceback" not in process.stderr
    assert not read_log(tmp_path).succeeded
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_000002"]
    assert quick_cli("run", *settings)[0] == 0
    comparing.assert_identical(tmp_path, finished_run[0])


@pytest.fixture
def stopped(quick_cli, benchmark_file, tmp_path):
    quick_cli("run", benchmark_file, SAVING, "max_steps=2", "seed=null", f"output_dir={tmp_path / 'run'}")
    return tmp_path / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_changed_recipe_or_data_is_refused(quick_cli, benchmark_file, stopped, tmp_path):
    fewer = write_rows(tmp_path / "fewer.jsonl", read_rows(benchmark_file.with_name("train.jsonl"))[1:])
    before = contents(stopped)
    for changes, message in [
        (["seed=null", "optimizer.learning_rate=0.1"], "optimizer.learning_rate was 0.0003, and is now 0.1"),
        (["seed=null", "rollout.max_lag=1"], "rollout.max_lag was 0"),
        (["seed=5"], "seed was"),
        (["seed=null", f"data.train={fewer}"], "the data changed"),
        (["seed=null", "max_steps=1"], "already finished"),
    ]:
        status, out, err = quick_cli("run", benchmark_file, *changes, "resume=true", f"output_dir={stopped}")
        assert (status, message in out + err) == (1 if "finished" in message else 2, True), out + err
        assert contents(stopped) == before
    status, _, err = quick_cli("run", benchmark_file, f"output_dir={stopped}")
    assert (status, "or add resume=true" in err) == (2, True)


@pytest.mark.slow
def test_a_moved_file_of_the_same_problems_is_accepted(quick_cli, benchmark_file, stopped, tmp_path):
    moved = shutil.copy(benchmark_file.with_name("train.jsonl"), tmp_path / "moved.jsonl")
    seed = read_log(stopped).value("seed")
    settings = [f"data.train={moved}", "seed=null", "max_steps=3", "resume=true", f"output_dir={stopped}"]
    assert quick_cli("run", benchmark_file, *settings)[0] in (0, 1)
    assert (len(comparing.metrics(stopped)), read_log(stopped).value("seed")) == (3, seed)


@pytest.mark.slow
def test_a_damaged_or_newer_checkpoint_is_named(quick_cli, stopped):
    def refusal(*settings):
        status, _, err = quick_cli("run", stopped / "config.yaml", *settings, "resume=true", f"output_dir={stopped}")
        assert status == 2
        return err

    (checkpoint,) = RunFolder(stopped).checkpoints.published()
    (stopped / "result.txt").write_text("")
    assert "Raise max_steps" in refusal()
    metadata = checkpoint / ".metadata"
    metadata.write_bytes(bytes(metadata.stat().st_size))
    assert "no earlier one is whole" in refusal("max_steps=9")
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest | {"file_crc32": {}}))  # as release 0.1 wrote it
    assert "does not load" in refusal("max_steps=9")
    metadata.write_bytes(b"")
    assert "damaged or incomplete" in refusal("max_steps=9")
    (checkpoint / "checkpoint.json").write_text(json.dumps({"format_version": 4}))
    assert "format_version 4" in refusal("max_steps=9")


def test_resume_needs_a_folder_of_ours(cli, benchmark_file, tmp_path):
    assert "needs output_dir" in cli("run", benchmark_file, "resume=true")[2]
    (tmp_path / "config.yaml").write_text("mine")
    status, _, err = cli("run", benchmark_file, "resume=true", f"output_dir={tmp_path}")
    assert (status, "never overwritten" in err) == (2, True)


def zero_4_kb(checkpoint):
    with next(checkpoint.glob("*.distcp")).open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(4096))


@pytest.mark.slow
def test_silent_damage_falls_back_to_the_checkpoint_before(quick_cli, benchmark_file, finished_run, tmp_path):
    run = tmp_path / "run"
    settings = [benchmark_file, SAVING, "resume=true", f"output_dir={run}"]
    quick_cli("run", *settings, "max_steps=4")
    zero_4_kb(run / "checkpoints/step_000004")
    status, out, err = quick_cli("export", run, tmp_path / "model")
    assert (status, "after step 2" in out, "step_000004 is damaged" in err) == (0, True, True)
    assert {path.stat().st_mode for path in (tmp_path / "model").iterdir()} == {(run / "result.txt").stat().st_mode}
    status, out, err = quick_cli("run", *settings)
    assert (status, "Resuming after step 2" in out, "damaged_step_000004" in err) == (0, True, True), err
    comparing.assert_identical(run, finished_run[0])


@pytest.mark.slow
def test_the_audit_covers_the_steps_before_a_resume(quick_cli, benchmark_file, tmp_path):
    for steps in (2, 4, 6):
        quick_cli("run", benchmark_file, SAVING, "resume=true", f"output_dir={tmp_path}", f"max_steps={steps}")
    assert quick_cli("audit", tmp_path)[0] == 0
    first = tmp_path / "rollouts/step_000001.jsonl"
    honest = read_rows(first)
    write_rows(first, [row | {"completions": ["7"] * len(row["completions"])} for row in honest])
    assert "step_000001.jsonl:1: error [grading]" in quick_cli("audit", tmp_path)[1]
    write_rows(first, honest)
    (tmp_path / "attempt_1.txt").write_text("")
    status, out, _ = quick_cli("audit", tmp_path)
    assert (status, "error [records]" in out) == (1, True)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_full_disk_at_the_last_save_spares_the_result(quick_cli, benchmark_file, finished_run, tmp_path):
    settings = [benchmark_file, "system.checkpoint_last=true", "resume=true", f"output_dir={tmp_path}"]
    room = 400_000  # for any file but a checkpoint's
    process = command("run", *settings, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert (process.returncode, "Result: reached" in process.stdout) == (0, True), process.stderr
    assert "could not be written" in process.stderr
    assert "No weights will be kept" not in process.stdout
    kept = {name: (tmp_path / name).read_bytes() for name in ("result.txt", "metrics.jsonl")}
    assert quick_cli("run", *settings)[0] == 0
    assert kept == {name: (tmp_path / name).read_bytes() for name in kept}
    assert len(RunFolder(tmp_path).checkpoints.published()) == 1
    comparing.assert_identical(tmp_path, finished_run[0])
