"""The software that a run stood on, for a bug report."""

import json
import platform
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import reasoning_grpo

AMD_DRIVER = Path("/sys/module/amdgpu/version")


def write_versions(path: Path) -> None:
    checkout = Path(reasoning_grpo.__file__).parents[1]
    commit = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    versions = {
        "reasoning_grpo": reasoning_grpo.__version__,
        "commit": _first_line(commit) if (checkout / ".git").exists() else None,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "driver": driver_version(),
        "packages": _installed_packages(),
    }
    path.write_text(json.dumps(versions, indent=2) + "\n")


@cache
def _installed_packages() -> dict[str, str]:
    """Read every package's metadata once per process, since that takes about half a second."""
    # Reversed, so that the copy that Python would import comes last and stays.
    packages = {package.name: package.version for package in reversed(list(distributions())) if package.name}
    return dict(sorted(packages.items()))


def driver_version() -> str | None:
    if version := _first_line(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]):
        return f"NVIDIA {version}"
    return f"AMD {AMD_DRIVER.read_text().strip()}" if AMD_DRIVER.exists() else None


def _first_line(program: list[str]) -> str | None:
    try:
        output = subprocess.run(program, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return output.strip().partition("\n")[0]
