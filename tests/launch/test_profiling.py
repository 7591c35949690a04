"""What a vendor needs to tune a system: traces of any rank, NVTX ranges and NUMA binding."""

import json
from contextlib import contextmanager, nullcontext

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.timer import PhaseTimer
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.launch import host, torchrun
from reasoning_grpo.launch.jobs import run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.folder import RunFolder
from tests.processes import command
from tests.refusals import refused


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_rollout_worker_can_be_traced_alone(benchmark_file, tmp_path):
    keys = ["system.ranks=2", "system.rollout_ranks=1", "system.profile_steps=2", "system.profile_ranks=1"]
    process = command("bench", benchmark_file, "--steps=1", *keys, f"output_dir={tmp_path}")
    assert process.returncode == 0, process.stderr
    (trace,) = (tmp_path / "traces").iterdir()
    names = {event.get("name") for event in json.loads(trace.read_bytes())["traceEvents"]}
    assert (trace.name, {"step 2", "generation", "weight_sync"} <= names) == ("step_000002_rank_1.json", True)


def test_a_rank_that_does_not_exist_is_refused():
    with refused("system.profile_ranks"):
        load_config("tiny", ["system.ranks=2", "system.profile_steps=1", "system.profile_ranks=0,2"])


@pytest.mark.parametrize(("device", "marks"), [("cuda", ["step 3", "training", "end", "end"]), ("cpu", [])])
def test_steps_and_phases_are_nvtx_ranges_on_a_gpu(monkeypatch, device, marks):
    seen = []

    @contextmanager
    def nvtx_range(name):
        seen.append(name)
        yield
        seen.append("end")

    monkeypatch.setattr(torch.cuda.nvtx, "range", nvtx_range)
    monkeypatch.setattr("reasoning_grpo.distributed.timer.synchronize", lambda device: None)
    timer = PhaseTimer(torch.device(device))
    with timer.traced(3), timer.phase("training"):
        pass
    assert seen == marks


@pytest.mark.parametrize("binding", [None, "node", "socket", "exclusive", "core-complex"])
def test_torchrun_gets_the_numa_binding(monkeypatch, tmp_path, binding):
    def stop(arguments):
        raise RunFailed(f"It got {arguments.numa_binding}.")

    monkeypatch.setattr(torchrun.torchrun, "run", stop)
    config = load_config("tiny", [f"system.numa_binding={binding or 'null'}"])
    with pytest.raises(RunFailed, match=f"It got {binding}"):
        run_job("builtins:id", config, RunFolder(tmp_path), tmp_path, Node())


@pytest.mark.parametrize(
    ("device", "numactl", "is_refused"),
    [("cuda", "numactl", False), ("cuda", None, True), ("cpu", "numactl", True)],
)
def test_numa_binding_needs_a_gpu_and_numactl(monkeypatch, device, numactl, is_refused):
    monkeypatch.setattr(host, "device_type", lambda system: device)
    monkeypatch.setattr(host, "require_compiler", lambda system: None)
    monkeypatch.setattr(host.shutil, "which", lambda name: numactl)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with refused("system.numa_binding") if is_refused else nullcontext():
        host.require_host(SystemConfig(numa_binding="node"))
