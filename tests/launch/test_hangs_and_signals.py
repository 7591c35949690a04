"""Hung ranks and lost terminals, with real processes."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from reasoning_grpo.output.log import read_log
from tests.miniature import read_rows
from tests.processes import DEADLINE, ROOT, command, nodes, python, rank_process, running
from tests.warm_python import fork_of

pytestmark = pytest.mark.slow

ENDLESS = ["max_steps=9000", "eval.first_samples=9999999"]
FAULTY = "system.engine=tests.rollout.faulty_engines"


def freeze(process):
    os.kill(fork_of(process.pid), signal.SIGSTOP)


def wait_for_a_heartbeat_from_the_loop(process):
    """A frozen rank's stack is that of its last heartbeat, which may be older than the first step."""
    heartbeat = Path(process.cmdline()[-3], f"rank_{process.environ()['RANK']}.json")
    while "in train_to_target" not in heartbeat.read_text():
        time.sleep(0.1)


@pytest.mark.usefixtures("warm_start")
def test_a_frozen_rank_is_named_and_the_job_ends_in_time(benchmark_file, tmp_path):
    settings = [*ENDLESS, "system.ranks=2", "system.stall_seconds=8", f"output_dir={tmp_path}"]
    with running("run", benchmark_file, *settings) as (launcher, _):
        rank = rank_process(launcher, 1)
        wait_for_a_heartbeat_from_the_loop(rank)
        freeze(rank)
        _, err = launcher.communicate(timeout=DEADLINE)
    warning, _, error = err.partition("error: ")
    who = f"Rank 1 (trainer and rollout worker) on {socket.gethostname()} has been frozen"
    assert (launcher.returncode, who in warning, error.startswith(who)) == (3, True, True), err
    assert 6 <= int(re.search(r"for (\d+) s", error)[1]) < 8  # the watchdog counts alike on a busy host
    assert ("in train_to_target" in error, "Traceback" in err) == (True, False)
    assert read_log(tmp_path).first("run_stop").metadata["status"] == "aborted"


@pytest.mark.usefixtures("warm_start")
def test_a_rank_that_is_stuck_on_another_node_is_named_by_both(benchmark_file, tmp_path):
    settings = [*ENDLESS, f"{FAULTY}:Hanging", "system.nodes=2", "system.ranks=2", "system.rollout_ranks=1"]
    with nodes(2, "run", benchmark_file, *settings, "system.stall_seconds=10", f"output_dir={tmp_path}") as launchers:
        errors = [launcher.communicate(timeout=DEADLINE)[1] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [3, 3]
    for err in errors:
        assert "error: Rank 1 (rollout worker 0) on " in err, errors
        assert all(text in err for text in ("stuck in a call", "in generation", "in wait_for_ever"))
    assert "Rank 0 (trainer 0)" in (tmp_path / "traceback.txt").read_text()
    assert "last_completed_collective" in (tmp_path / "traceback.txt").read_text()


@pytest.mark.usefixtures("warm_start")
def test_slow_but_healthy_work_trips_nothing(benchmark_file, tmp_path):
    settings = [f"{FAULTY}:Plodding", "system.ranks=2", "system.stall_seconds=8", "max_steps=1"]
    process = command("run", benchmark_file, *settings, f"output_dir={tmp_path}", cwd=ROOT)
    assert (process.returncode, "stuck" in process.stderr) == (1, False), process.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 3), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_leaves_no_success_and_no_process_even_a_frozen_one(benchmark_file, tmp_path, number, status):
    with running("run", benchmark_file, *ENDLESS, f"output_dir={tmp_path}") as (launcher, _):
        freeze(rank_process(launcher, 0))
        launcher.send_signal(number)
        _, err = launcher.communicate(timeout=120)  # the watchdog would take minutes more
    assert (launcher.returncode, "Stopped by SIGINT" in err, "Traceback" in err) == (status, status == 3, False), err
    assert not read_log(tmp_path).succeeded


def test_ctrl_c_ends_the_wait_for_other_nodes(benchmark_file, tmp_path):
    with nodes(1, "run", benchmark_file, "system.nodes=2", "system.ranks=2", f"output_dir={tmp_path}") as (launcher,):
        while not psutil.Process(launcher.pid).net_connections():
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.send_signal(signal.SIGINT)
        _, err = launcher.communicate(timeout=30)
    assert (launcher.returncode, "Stopped by SIGINT" in err) == (3, True)


@pytest.mark.usefixtures("warm_start")
def test_sighup_saves_as_sigterm_does(benchmark_file, tmp_path, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    with running("run", benchmark_file, *ENDLESS, "system.checkpoint_every=9999", f"output_dir={tmp_path}") as (
        launcher,
        _,
    ):
        launcher.send_signal(signal.SIGHUP)
        _, err = launcher.communicate(timeout=DEADLINE)
    steps = len(read_rows(tmp_path / "metrics.jsonl"))
    assert (launcher.returncode, f"Stopped by SIGHUP, after a checkpoint of step {steps}." in err) == (3, True), err


@pytest.mark.usefixtures("warm_start")
def test_under_nohup_a_run_outlives_its_terminal(benchmark_file, tmp_path):
    program = ["nohup", python(), "-m", "reasoning_grpo", "run", benchmark_file, "--runs=1", "seed=null"]
    program += ["max_steps=30", "eval.first_samples=9999", "system.checkpoint_every=99", f"output_dir={tmp_path}"]
    with subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        assert any(line.startswith("step") for line in launcher.stdout)
        launcher.stdout.close()
        for process in (rank_process(launcher, 0), launcher):
            os.kill(fork_of(process.pid), signal.SIGHUP)
        assert launcher.wait(DEADLINE) in (0, 1)
    (run,) = tmp_path.glob("results/*/*/run_0")
    assert len(read_rows(run / "metrics.jsonl")) == 30
    assert "Result: " in (run / "console.txt").read_text()
    assert (run.parent / "report.html").exists()


@pytest.mark.parametrize(
    ("engine", "message", "has_traceback"),
    [
        ("Refused", "Rank 0 crashed: [Errno 111] Connection refused", True),
        ("Failing", "error: The vendor's own", False),
    ],
)
@pytest.mark.usefixtures("warm_start")
def test_a_failure_keeps_its_own_words(benchmark_file, tmp_path, engine, message, has_traceback):
    process = command("run", benchmark_file, f"{FAULTY}:{engine}", f"output_dir={tmp_path}", cwd=ROOT)
    assert (process.returncode, message in process.stderr, "disk" in process.stderr) == (3, True, False), process.stderr
    assert ("Traceback" in process.stderr) == has_traceback


@pytest.mark.usefixtures("warm_start")
def test_a_job_whose_temporary_folder_is_deleted_ends_and_says_so(benchmark_file, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with running("run", benchmark_file, *ENDLESS, f"output_dir={tmp_path / 'run'}") as (launcher, _):
        scratch.rename(tmp_path / "gone")  # at once, since the job keeps writing to it
        _, err = launcher.communicate(timeout=60)
    assert (launcher.returncode, "were deleted while it ran" in err, "Traceback" in err) == (3, True, False), err
