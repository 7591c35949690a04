"""What `doctor` asks of each host before any rank starts."""

import json
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path

import torch
from huggingface_hub import constants

from reasoning_grpo.config import Config, changed
from reasoning_grpo.distributed.devices import accelerator_bytes, device_type
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.models.files import is_downloaded
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.runtime.launch import host
from reasoning_grpo.runtime.output.versions import driver_version
from reasoning_grpo.tools.doctor.checks import Result, Row, worst
from reasoning_grpo.tools.plan.plan import make_plan, remedies

GIB = 2**30
SHARED_MEMORY = Path("/dev/shm")
UNKNOWN_MODEL = Result("warning", "The model's config is not on this host.", "Run `reasoning-grpo prepare` first.")


class HostChecks:
    def __init__(self, config: Config, model_folder: Path | None) -> None:
        self._config, self._system, self._model_folder = config, config.system, model_folder

    def rows(self, seconds: float) -> Iterator[Row]:
        for check in (
            self.devices,
            self.driver,
            self.packages,
            self.compiler,
            self.memory,
            self.shared_memory,
            self.disk,
        ):
            yield Row(check.__name__.replace("_", " "), *astuple(_guarded(check, seconds)))

    def devices(self) -> Result:
        host.require_devices(self._system)
        kind = device_type(self._system)
        if kind != "cpu":
            name = torch.get_device_module(kind).get_device_properties(0).name
            return Result("ok", f"{torch.accelerator.device_count()} × {name}, for {self._system.ranks_per_node} ranks")
        if self._system.device == "auto" and driver_version():
            return Result(
                "warning",
                "The host has a GPU driver, but torch sees no GPU.",
                "Set system.device=cuda to learn why.",
            )
        return Result("ok", f"CPU, for {self._system.ranks_per_node} ranks")

    def driver(self) -> Result:
        version, build = driver_version(), f"torch {torch.__version__}"
        if not self._system.needs_accelerator and device_type(self._system) == "cpu":
            return Result("ok", f"None is needed; {build}")
        if device_type(self._system) != "cpu":
            return Result("ok", f"{version or 'It works'}; {build}")
        if outdated := host.outdated_driver():
            raise outdated
        if version:
            return Result("ok", f"{version}; {build}")
        return Result("failed", "No GPU driver answers.", "Install one. CUDA 13 needs NVIDIA's 580 or newer.")

    def packages(self) -> Result:
        host.require_packages(self._system)
        return Result("ok", "All that the system keys name are installed.")

    def compiler(self) -> Result:
        compiler = host.require_compiler(self._system)
        if compiler is None:
            return Result("ok", "None is needed.")
        return Result("ok", f"{compiler}, with Python.h")

    def memory(self) -> Result:
        if not self._model_folder:
            return UNKNOWN_MODEL
        config = self._config
        if device_type(self._system) != "cpu":  # the device that is here, and not the one that the file describes
            own = accelerator_bytes(self._system.model_copy(update={"device_memory_gib": None})) or 0
            config = changed(config, {"system.device_memory_gib": own / GIB})
        plan = make_plan(config, self._model_folder)
        needed = max(sum(parts.values()) for parts in plan.peaks.values())
        detail = f"A rank needs about {needed / GIB:.1f} of {plan.capacity / GIB:.1f} GiB."
        if not plan.shortfall:
            return Result("ok", detail)
        if config.system.has_custom_trainer:
            return Result("warning", detail, "That is with a whole copy on each rank. Your trainer must shard it.")
        changes, best = remedies(plan, self._model_folder)
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in changes.items())
        return Result("failed", detail, "Use devices with more memory." if best.shortfall else f"Set {settings}")

    def shared_memory(self) -> Result:
        # NCCL and vLLM pass data between a host's ranks through it. Docker gives 64 MiB unless told otherwise.
        needed = GIB if self._system.ranks_per_node > 1 and device_type(self._system) != "cpu" else GIB / 64
        return _room(SHARED_MEMORY, needed, "Enlarge it, in Docker with --shm-size 16g.")

    def disk(self) -> Result:
        config, system = self._config, self._system
        parameters = model_shape(self._model_folder).count() if self._model_folder else 0
        checkpoint = 12 * parameters
        answers = config.max_steps * config.prompts_per_step * config.selection.candidates
        records = answers * config.rollout.max_new_tokens * 12  # a token's text, id and log-prob
        # A new checkpoint is written before the oldest is dropped.
        needed = records + checkpoint * (
            system.checkpoints_kept + 1 if system.checkpoint_every else system.checkpoint_last
        )
        fix = "Free some space, choose another output_dir, or lower system.checkpoints_kept."
        results = [_room(Path(config.output_dir or "results"), needed, fix)]
        if not is_downloaded(config.model):
            results.append(_room(Path(constants.HF_HUB_CACHE), 2 * parameters, "Free some space, or set HF_HOME."))
        return worst(results)


def _room(path: Path, needed: float, fix: str) -> Result:
    path = user_path(str(path)).absolute()
    existing = next(one for one in (path, *path.parents) if one.exists())
    free = shutil.disk_usage(existing).free
    detail = f"{existing} has {free / GIB:,.2f} GiB free, and needs {needed / GIB:,.2f}."
    return Result("ok", detail) if free >= needed else Result("failed", detail, fix)


def _guarded(check: Callable[[], Result], seconds: float) -> Result:
    """In a thread, since a call into a broken driver may never return."""
    results: list[Result] = [
        Result("failed", f"It did not finish in {seconds:g} s.", "Check the host's driver and disks.")
    ]

    def attempt() -> None:
        try:
            results.append(check())
        except BadInput as error:
            results.append(Result("failed", error.cause, error.fix or "Change the system keys."))
        except Exception as error:
            results.append(
                Result("failed", f"It crashed: {error!r}", "Check the installation with scripts/install.sh.")
            )

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[-1]
