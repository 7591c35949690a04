"""A host that has only what `bench` and `doctor` need: no optional packages, and a model's config without weights."""

import os
import shutil

from tests.processes import ROOT, warm_environment

UNUSED_PACKAGES = ["vllm", "datasets", "mlperf_logging", "math_verify", "latex2mathml", "matplotlib"]


def without_unused_packages(folder):
    """Return a context manager that yields an environment in which no process can import them."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({UNUSED_PACKAGES}))")
    return warm_environment(os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])})


def config_only(model, folder):
    """Return the override for a copy of the model that has only its config."""
    shutil.copy(model / "config.json", folder)
    return f"model.name={folder}"
