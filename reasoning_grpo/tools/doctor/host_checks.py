"""Check each host before any rank starts."""

import json
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import constants

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.closed import closed_division_violations, range_violations
from reasoning_grpo.config.rules import MIN_RUNS
from reasoning_grpo.distributed.devices import accelerator_bytes, compute_dtype, device_type
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.launch import host
from reasoning_grpo.models.folders import is_downloaded
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.output.versions import driver_version
from reasoning_grpo.tools.doctor.checks import found
from reasoning_grpo.tools.findings import Finding, worst
from reasoning_grpo.tools.plan.fit import make_plan, remedies

GIB = 2**30
SHARED_MEMORY = Path("/dev/shm")
UNKNOWN_MODEL = found("warning", "The model's config is not on this host.", "Run `reasoning-grpo prepare` first.")


class HostChecks:
    def __init__(self, config: Config, model_folder: Path | None) -> None:
        self._config, self._system, self._model_folder = config, config.system, model_folder

    def findings(self, seconds: float) -> Iterator[Finding]:
        for check in (
            self.devices,
            self.driver,
            self.packages,
            self.compiler,
            self.memory,
            self.shared_memory,
            self.disk,
            self.submission,
        ):
            yield replace(_guarded(check, seconds), rule=check.__name__.replace("_", " "))

    def devices(self) -> Finding:
        host.require_devices(self._system)
        kind = device_type(self._system)
        if kind != "cpu":
            name = torch.get_device_module(kind).get_device_properties(0).name
            return found(
                "passed", f"{torch.accelerator.device_count()} × {name}, for {self._system.ranks_per_node} ranks"
            )
        if self._system.device == "auto" and driver_version():
            return found(
                "warning",
                "The host has a GPU driver, but torch sees no GPU.",
                "Set system.device=cuda to learn why.",
            )
        return found("passed", f"CPU, for {self._system.ranks_per_node} ranks")

    def driver(self) -> Finding:
        version, build = driver_version(), f"torch {torch.__version__}"
        if not self._system.needs_accelerator and device_type(self._system) == "cpu":
            return found("passed", f"None is needed; {build}")
        if device_type(self._system) != "cpu":
            return found("passed", f"{version or 'It works'}; {build}")
        if outdated := host.outdated_driver():
            raise outdated
        if version:
            return found("passed", f"{version}; {build}")
        return found("failed", "No GPU driver answers.", "Install one. CUDA 13 needs NVIDIA's 580 or newer.")

    def packages(self) -> Finding:
        host.require_packages(self._system)
        return found("passed", "All that the system keys name are installed.")

    def compiler(self) -> Finding:
        compiler = host.require_compiler(self._system)
        if compiler is None:
            return found("passed", "None is needed.")
        return found("passed", f"{compiler}, with Python.h")

    def memory(self) -> Finding:
        if not self._model_folder:
            return UNKNOWN_MODEL
        config = self._config
        if device_type(self._system) != "cpu":  # the device that is here, and not the one that the file describes
            device_bytes = accelerator_bytes(self._system.model_copy(update={"device_memory_gib": None})) or 0
            config = changed(config, {"system.device_memory_gib": device_bytes / GIB})
        plan = make_plan(config, self._model_folder)
        needed = max(sum(parts.values()) for parts in plan.peaks.values())
        message = f"A rank needs about {needed / GIB:.1f} of {plan.capacity / GIB:.1f} GiB."
        if not plan.shortfall:
            return found("passed", message)
        if config.system.has_custom_trainer:
            return found("warning", message, "That is with a whole copy on each rank. Your trainer must shard it.")
        changes, best = remedies(plan, self._model_folder)
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in changes.items())
        return found("failed", message, "Use devices with more memory." if best.shortfall else f"Set {settings}")

    def shared_memory(self) -> Finding:
        # NCCL and vLLM pass data between a host's ranks through it. Docker gives 64 MiB unless told otherwise.
        needed = GIB if self._system.ranks_per_node > 1 and device_type(self._system) != "cpu" else GIB / 64
        return _room(SHARED_MEMORY, needed, "Enlarge it, in Docker with --shm-size 16g.")

    def disk(self) -> Finding:
        config, system = self._config, self._system
        parameters = model_shape(self._model_folder).count() if self._model_folder else 0
        checkpoint_bytes = 12 * parameters  # fp32 weights and Adam's two moments
        completions = config.max_steps * config.prompts_per_step * config.selection.candidates
        records = completions * config.rollout.max_new_tokens * 12  # a token's text, id and log-prob
        # A new checkpoint is written before the oldest is dropped.
        checkpoints = system.checkpoints_kept + 1 if system.checkpoint_every else int(system.checkpoint_last)
        passing_weights = parameters * compute_dtype(system, device_type(system) == "cpu").itemsize
        needed = records + checkpoints * checkpoint_bytes + passing_weights
        fix = "Free some space, choose another output_dir, or lower system.checkpoints_kept."
        findings = [_room(Path(config.output_dir or "results"), needed, fix)]
        if not is_downloaded(config.model):
            findings.append(_room(Path(constants.HF_HUB_CACHE), 2 * parameters, "Free some space, or set HF_HOME."))
        return worst(findings)

    def submission(self) -> Finding:
        """Say whether a closed submission with these keys could pass review. Only division=closed makes that a must."""
        closed = changed(self._config, {"division": "closed"})
        if differing := [*closed_division_violations(closed), *range_violations(closed)]:
            return found("passed", f"Runs would be open, because of {', '.join(differing)}.")
        try:
            from reasoning_grpo.tools.submit.eligibility import require_eligible
        except ImportError as error:  # the other checks need no package of a review
            return found("warning", f"A submission needs {error.name}.", "Run scripts/install.sh.")
        try:
            require_eligible(closed, MIN_RUNS, user_path(closed.output_dir) if closed.output_dir else None)
        except BadInput as error:
            return found("failed" if self._config.division == "closed" else "warning", error.cause, error.fix)
        return found("passed", "Nothing here keeps a closed submission from passing review.")


def _room(path: Path, needed: float, fix: str) -> Finding:
    path = user_path(str(path)).absolute()
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    message = f"{existing} has {free / GIB:,.2f} GiB free, and needs {needed / GIB:,.2f}."
    return found("passed", message) if free >= needed else found("failed", message, fix)


def _guarded(check: Callable[[], Finding], seconds: float) -> Finding:
    """Run a check in a thread, since a call into a broken driver may never return."""
    findings: list[Finding] = [
        found("failed", f"It did not finish in {seconds:g} s.", "Check the host's driver and disks.")
    ]

    def run_check() -> None:
        try:
            findings.append(check())
        except BadInput as error:
            findings.append(found("failed", error.cause, error.fix or "Change the system keys."))
        except Exception as error:
            findings.append(
                found("failed", f"It crashed: {error!r}", "Check the installation with scripts/install.sh.")
            )

    thread = threading.Thread(target=run_check, daemon=True)
    thread.start()
    thread.join(seconds)
    return findings[-1]
