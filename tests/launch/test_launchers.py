"""Kubeflow, Kubernetes, and launchers that start too much."""

import json
import os
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from reasoning_grpo.launch.nodes import launcher_settings
from reasoning_grpo.output.log import read_log
from tests import comparing
from tests.processes import DEADLINE, ROOT, free_port, start

MANIFEST = list(yaml.safe_load_all((ROOT / "scripts/kubernetes.yaml").read_text()))


def finish(launchers):
    try:
        errors = [launcher.communicate(timeout=DEADLINE)[1] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
    return [launcher.returncode for launcher in launchers], errors


def kubeflow(port, node, **more):
    sizes = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_NODE_RANK": str(node), "PET_MAX_RESTARTS": "3"}
    return os.environ | sizes | {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port} | more


def test_the_manifest_has_the_published_schema():
    for document in MANIFEST:
        kubernetes_validate.validate(document, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(MANIFEST[-1] | {"spek": {}}, "1.33", strict=True)


def test_the_manifest_asks_for_rdma_and_names_its_whole_size():
    (container,) = MANIFEST[-1]["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert any(resource.startswith("rdma/") for resource in container["resources"]["limits"])
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert "submission.platform=$(PLATFORM)" in container["command"]
    assert variables["PLATFORM"] == f"{MANIFEST[-1]['spec']['completions']}x{variables['SYSTEM']}"


@pytest.fixture
def image(tmp_path_factory):
    """A folder with our scripts, in which installing is done and gave the interpreter of the tests."""
    folder = tmp_path_factory.mktemp("image")
    shutil.copy(ROOT / "run_and_time.sh", folder)
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    (folder / "scripts/install.sh").write_text("#!/bin/sh\n")
    (installed := folder / ".venv/bin/reasoning-grpo").parent.mkdir(parents=True)
    installed.write_text('#!/bin/sh\nexec "$PYTHON_EXEC" -m reasoning_grpo "$@"\n')
    installed.chmod(0o755)
    return folder


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_two_nodes_reach_the_target_by_the_manifests_command(benchmark_file, finished_run, image, tmp_path):
    """Only the values that its user must choose are changed. Kubernetes adds the index."""
    (container,) = MANIFEST[-1]["spec"]["template"]["spec"]["containers"]
    variables = {one["name"]: one["value"] for one in container["env"]}
    own = {"BENCHMARK": str(benchmark_file), "SYSTEM": "cpu", "OUTPUT_DIR": str(tmp_path), "PET_NPROC_PER_NODE": "1"}
    own |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    assert own.keys() <= variables.keys()
    variables |= own | {"REASONING_GRPO_POWER": "echo 100"}
    program = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in container["command"]]
    pods = [
        subprocess.Popen(
            program,
            cwd=image,
            env=os.environ | variables | {"JOB_COMPLETION_INDEX": str(index)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(MANIFEST[-1]["spec"]["completions"])
    ]
    statuses, errors = finish(pods)
    assert statuses == [0, 0], errors
    comparing.assert_equal_up_to_rounding(tmp_path, finished_run[0])
    log = read_log(tmp_path)
    assert (log.value("system.nodes"), log.value("system.ranks")) == (2, 2)
    assert json.loads((tmp_path / "energy.json").read_text())["joules_to_target"] == pytest.approx(200 * log.seconds)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_under_kubeflow_a_failed_run_is_not_restarted(benchmark_file, tmp_path):
    port, run = free_port(), ["run", benchmark_file, "rollout.max_logprob_gap=1e-12", f"output_dir={tmp_path}"]
    statuses, errors = finish([start(*run, env=kubeflow(port, node)) for node in (0, 1)])
    assert (statuses, len(read_log(tmp_path).all("run_start"))) == ([3, 3], 1), errors


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_folder_that_is_not_shared_is_named_on_every_node(cli, benchmark_file, tmp_path_factory, monkeypatch):
    """Node 1 is this process, so that it need not wait for a slow file system."""
    port, run = free_port(), ["run", benchmark_file, "output_dir=run"]
    first = start(*run, env=kubeflow(port, 0), cwd=tmp_path_factory.mktemp("node"))
    monkeypatch.setattr("reasoning_grpo.launch.nodes.SECONDS_TO_APPEAR", 0)
    monkeypatch.setattr(os, "environ", kubeflow(port, 1))
    monkeypatch.chdir(tmp_path_factory.mktemp("node"))
    status, _, err = cli(*run)
    statuses, errors = finish([first])
    assert [*statuses, status] == [2, 2], (errors, err)
    assert all("output_dir: node 1 does not see" in error for error in (*errors, err))


def test_the_command_line_wins_over_kubeflows_sizes(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PET_NNODES": "3:3", "PET_NPROC_PER_NODE": "8"})
    assert launcher_settings([]) == ["system.nodes=3", "system.ranks=24"]
    assert launcher_settings(["system.ranks=6"]) == ["system.nodes=3"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PET_NNODES": "2:4"}, "cannot change its size"),
        ({"TORCHELASTIC_RUN_ID": "none"}, "Leave torchrun out"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "srun --ntasks-per-node=1"),
    ],
)
@pytest.mark.parametrize("name", ["run", "bench", "doctor", "evaluate"])
def test_a_launcher_that_cannot_work_is_told_how_to_start(cli, benchmark_file, monkeypatch, variables, message, name):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    status, _, err = cli(name, benchmark_file)
    assert (status, message in err) == (2, True), err
