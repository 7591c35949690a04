"""scripts/install.sh on hosts that are played by their programs. scripts/try_docker.sh installs for real."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.processes import ROOT


@pytest.fixture
def install(tmp_path):
    """pip only notes its arguments."""
    for name in ("scripts", "requirements"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    stand_ins = tmp_path / "stand_ins"
    (stand_ins / "pip").mkdir(parents=True)
    (stand_ins / "pip/__init__.py").touch()
    (stand_ins / "pip/__main__.py").write_text("import sys; print(*sys.argv[1:], file=open('pip.txt', 'a'))")
    python = stand_ins / "python"  # putting the real pip into each .venv would take seconds
    python.write_text(f'#!/bin/sh\n[ "$2" = venv ] && set -- "$@" --without-pip\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)

    def run(*flags, gpu=None, hip=None):
        for name in ("nvidia-smi", "amd-smi", "rocm-smi"):
            (stand_ins / name).write_text(f"#!/bin/sh\n{'echo GPU 0' if name == gpu else 'exit 1'}\n")
            (stand_ins / name).chmod(0o755)
        if gpu == "amd-smi":
            (stand_ins / "torch.py").write_text(f"class version:\n    hip = {hip!r}")
        paths = {"PATH": f"{stand_ins}:{os.environ['PATH']}", "PYTHONPATH": str(stand_ins), "PYTHON": str(python)}
        return subprocess.run(
            [tmp_path / "scripts/install.sh", *flags], env=os.environ | paths, capture_output=True, text=True
        )

    return run


@pytest.mark.slow
def test_an_installed_torch_is_used_and_held(install, tmp_path):
    assert install("--use-installed", gpu="nvidia-smi").returncode == 0
    found = subprocess.check_output(
        [tmp_path / ".venv/bin/python", "-c", "import torch; print(torch.__file__)"], text=True
    )
    assert found.strip() == torch.__file__
    assert f"torch=={torch.__version__.partition('+')[0]}" in (tmp_path / ".venv/constraints.txt").read_text()
    (tmp_path / "requirements.txt").write_text("# a newer lock")
    assert install(gpu="nvidia-smi").returncode == 0  # as run_and_time.sh calls it
    assert "requirements.txt" not in (tmp_path / "pip.txt").read_text()
    assert "Remove it first" in install("--locked").stderr


@pytest.mark.slow
def test_an_amd_host_gets_its_own_torch_or_is_told(install, tmp_path):
    refused = install(gpu="amd-smi")
    assert (refused.returncode, "no ROCm build of torch" in refused.stderr) == (2, True)
    assert install(gpu="amd-smi", hip="7.0").returncode == 0
    assert (tmp_path / ".venv/stack").read_text() == "installed\n"


def test_the_image_has_what_pyxis_and_infiniband_need():
    words = (ROOT / "Dockerfile").read_text().split()
    assert {"NVIDIA_VISIBLE_DEVICES=all", "libibverbs1", "ibverbs-providers"} <= set(words)
