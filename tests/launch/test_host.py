"""What a host must have. A GPU host is played by its programs and by torch's answers."""

import os
from contextlib import nullcontext

import pytest
import torch

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch import host
from reasoning_grpo.launch.torchrun import rank_environment
from tests.refusals import refused

without_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a host without an accelerator")


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("command", ["run", "bench", "evaluate", "tune"])
@pytest.mark.parametrize("setting", ["system=1xh100", "system.device_memory_gib=79"])
def test_a_gpu_system_never_runs_on_the_cpu(cli, tmp_path, monkeypatch, command, setting):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli(command, "gsm8k", setting)
    assert (status, "torch sees no accelerator" in err, "system.device=cpu" in err) == (2, True, True), err
    assert list(tmp_path.iterdir()) == []


def test_the_devices_must_be_enough_and_of_the_kind(one_gpu):
    host.require_devices(SystemConfig(device="cuda"))
    host.require_devices(SystemConfig(device="cpu", ranks=2))
    with refused("system.ranks"):
        host.require_devices(SystemConfig(ranks=2))
    with pytest.raises(BadInput, match="sees only cuda"):
        host.require_devices(SystemConfig(device="xpu"))


@pytest.mark.parametrize(("driver", "message"), [("570.86.15", "needs driver 580"), ("580.65.06", "CUDA_VISIBLE")])
def test_an_old_driver_is_named(tmp_path, monkeypatch, driver, message):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    built_for = torch.device("cuda")
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available=False: None if check_available else built_for
    )
    with pytest.raises(BadInput, match=message):
        host.require_devices(SystemConfig(device="cuda"))


def test_a_gpu_needs_a_compiler_and_pythons_headers(one_gpu, tmp_path, monkeypatch):
    assert host.require_compiler(SystemConfig())
    monkeypatch.setattr(host.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(BadInput, match=r"lacks Python\.h"):
        host.require_compiler(SystemConfig())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(BadInput, match="lacks gcc"):
        host.require_compiler(SystemConfig())
    assert host.require_compiler(SystemConfig(device="cpu")) is None


@pytest.mark.parametrize(
    ("own", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_threads_spin_little_unless_the_user_says_otherwise(monkeypatch, own, spins):
    monkeypatch.setattr(os, "environ", own)
    assert rank_environment(1).get("GOMP_SPINCOUNT") == spins


@pytest.mark.parametrize(("major", "workers", "is_refused"), [(8, 0, True), (8, 1, False), (9, 0, False)])
def test_batch_invariance_never_shares_an_ampere_gpu_with_the_trainer(one_gpu, monkeypatch, major, workers, is_refused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    system = SystemConfig(ranks=2, nodes=2, rollout_ranks=workers, engine_batch_invariant=True)
    with refused("system.engine_batch_invariant") if is_refused else nullcontext():
        host.require_devices(system)
