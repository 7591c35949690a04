"""Jobs of several nodes. scripts/try_slurm.sh runs one under a real Slurm."""

import json
import os
import subprocess

import pytest

from reasoning_grpo.output.log import read_log
from tests import comparing
from tests.hosts import two_hosts
from tests.miniature import read_rows
from tests.processes import DEADLINE, ROOT, nodes


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_trainer_and_two_workers_on_three_nodes(benchmark_file, finished_run, tmp_path):
    settings = [benchmark_file, "system.nodes=3", "system.ranks=3", "system.rollout_ranks=2", f"output_dir={tmp_path}"]
    with nodes(3, "run", *settings) as launchers:
        outputs = [launcher.communicate(timeout=DEADLINE) for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0, 0], outputs
    comparing.assert_equal_up_to_rounding(tmp_path, finished_run[0])
    assert (tmp_path / "console_node_2.txt").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_every_node_runs_the_config_of_node_0_and_exits_with_its_status(quick_cli, benchmark_file, tmp_path):
    settings = [benchmark_file, "system.nodes=2", "system.ranks=2", "max_steps=1", "seed=null"]
    for status, more in ((1, []), (1, ["resume=true"]), (2, [])):
        with nodes(2, "run", *settings, *more, f"output_dir={tmp_path / 'two'}") as launchers:
            outputs = [launcher.communicate(timeout=DEADLINE) for launcher in launchers]
        assert [launcher.returncode for launcher in launchers] == [status, status], outputs
    assert all("never overwritten" in err for _, err in outputs)

    drawn = f"seed={read_log(tmp_path / 'two').value('seed')}"
    quick_cli("run", benchmark_file, "max_steps=1", drawn, f"output_dir={tmp_path / 'one'}")
    lengths = [
        [row["lengths"][:16] for row in read_rows(tmp_path / name / "rollouts/step_000001.jsonl")]
        for name in ("one", "two")
    ]
    assert lengths[0] == lengths[1]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_evaluate_on_two_nodes(benchmark_file, quick_cli, tmp_path):
    settings = [benchmark_file, "--samples=16", "--json"]
    with nodes(2, "evaluate", *settings, "system.nodes=2", "system.ranks=2", f"output_dir={tmp_path}") as launchers:
        (first, _), (second, _) = outputs = [launcher.communicate(timeout=DEADLINE) for launcher in launchers]
    assert ([launcher.returncode for launcher in launchers], second) == ([0, 0], ""), outputs
    assert json.loads(first) == json.loads(quick_cli("evaluate", *settings)[1].splitlines()[-1])


@pytest.mark.slow
@pytest.mark.namespaces
def test_hosts_whose_names_resolve_to_loopback(benchmark_file, tmp_path):
    settings = [benchmark_file, "system.nodes=2", "system.ranks=2", f"output_dir={tmp_path / 'shared'}", "--json"]
    with two_hosts(tmp_path) as on_both:
        first, second = on_both("doctor", *settings, "system.engine=tests.rollout.faulty_engines:Late")
        assert (first.returncode, second.returncode, second.stdout) == (1, 1, ""), first.stderr + second.stderr
        rows = json.loads(first.stdout)["checks"]
        assert [row["name"] for row in rows if row["status"] != "ok"] == ["weight sync"]
        first, second = on_both("bench", *settings, "--random-weights", "--steps=1")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert json.loads(first.stdout)["devices"] == 2


@pytest.mark.parametrize(
    ("environment", "folder", "message"),
    [
        ({}, True, "scripts/run.sub"),
        ({"NODE_RANK": "2"}, True, "This is node 2"),
        ({"NODE_RANK": "0"}, False, "needs output_dir"),
        ({"NODE_RANK": "1", "CLEAR_CACHES": "1"}, True, "must succeed on each"),
    ],
)
def test_a_node_says_what_it_lacks(cli, benchmark_file, tmp_path, monkeypatch, environment, folder, message):
    monkeypatch.setattr("reasoning_grpo.launch.inputs.DROP_CACHES", tmp_path)
    monkeypatch.setattr("reasoning_grpo.launch.nodes.SECONDS_TO_REPORT", 0)  # no other node will come
    monkeypatch.delenv("SLURM_NODEID", raising=False)
    for name, value in (environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}).items():
        monkeypatch.setenv(name, value)
    settings = ["system.nodes=2", "system.ranks=2", *[f"output_dir={tmp_path}"] * folder]
    status, _, err = cli("run", benchmark_file, *settings)
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize("image", ["", "grpo.sqsh"])
def test_run_sub_starts_a_launcher_on_each_node(tmp_path, image):
    stand_ins = {"srun": 'echo "$MASTER_ADDR" "$@"', "scontrol": '[ "$2" = node ] && echo NodeAddr=127.0.0.1 || echo a'}
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "a,b", "SLURM_SUBMIT_DIR": "/code"}
    job |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "IMAGE": image, "DATA_DIR": str(tmp_path), "RUNS": "3"}
    _, last = subprocess.check_output(
        [ROOT / "scripts/run.sub", "gsm8k"], env=job, cwd=tmp_path, text=True
    ).splitlines()
    root, results = ("/opt/reasoning-grpo", "/results") if image else ("/code", tmp_path / "results")
    assert last.startswith("127.0.0.1 ")
    assert last.endswith(
        f"--ntasks-per-node=1 {root}/run_and_time.sh gsm8k system.nodes=2 output_dir={results}/job-7 --runs=3"
    )
    assert (
        f"--container-image=grpo.sqsh --container-mounts={tmp_path}:/data,{tmp_path}/results:/results" in last
    ) == bool(image)
    assert ("--container-writable" in last) == bool(image)
    doctor = subprocess.check_output([ROOT / "scripts/run.sub", "doctor", "gsm8k"], env=job, cwd=tmp_path, text=True)
    assert doctor.endswith(f"{root}/scripts/reasoning-grpo.sh doctor gsm8k system.nodes=2 output_dir={results}/job-7\n")
    assert "--kill-on-bad-exit" not in doctor
