"""Fill in MLPerf's system description, as far as this host can."""

import platform
import shutil
from importlib.metadata import packages_distributions, version
from pathlib import Path

import psutil
import torch

from reasoning_grpo import __version__
from reasoning_grpo.config import Config
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.review.rules.system_description import TO_FILL, accelerators

STATUS = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}
UNKNOWN_HOST_FIELDS = (
    "processor_interconnect",
    "storage_type",
    "networking",
    "networking_topology",
    "memory_configuration",
)
UNKNOWN_ACCELERATOR_FIELDS = (
    *("host_interconnect", "frequency", "on-chip_memories", "memory_configuration"),
    *("interconnect", "interconnect_topology"),
)


def describe_machine(config: Config, log: Log) -> dict[str, str]:
    pairs = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    cpu = {name.strip(): value.strip() for name, _, value in pairs}
    sockets = len({value for name, _, value in pairs if name.strip() == "physical id"}) or 1
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() and log.value("device") != "cpu" else None
    unknown = TO_FILL if accelerators(log) else "N/A"
    submission = config.submission
    packages = ["torch", "transformers", *(["vllm"] if log.value("generation_backend") == "vllm" else [])]
    return {
        "submitter": submission.org,
        "division": config.division,
        "status": STATUS[submission.status],
        "system_name": submission.platform,
        "number_of_nodes": str(config.system.nodes),
        "host_processors_per_node": str(sockets),
        "host_processor_model_name": cpu.get("model name", TO_FILL),
        "host_processor_core_count": str((psutil.cpu_count(logical=False) or sockets) // sockets),
        "host_processor_vcpu_count": str(psutil.cpu_count()),
        "host_processor_frequency": f"{cpu['cpu MHz']} MHz" if "cpu MHz" in cpu else TO_FILL,
        "host_processor_caches": cpu.get("cache size", TO_FILL),
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "host_storage_capacity": f"{shutil.disk_usage(log.path.parent).total / 2**30:.0f} GiB",
        **{f"host_{name}": TO_FILL for name in UNKNOWN_HOST_FIELDS},
        "accelerators_per_node": f"{accelerators(log) / config.system.nodes:g}",
        "accelerator_model_name": gpu.name if gpu else unknown,
        "accelerator_memory_capacity": f"{gpu.total_memory / 2**30:.0f} GiB" if gpu else unknown,
        **{f"accelerator_{name}": unknown for name in UNKNOWN_ACCELERATOR_FIELDS},
        "cooling": TO_FILL,
        "hw_notes": "",
        "framework": f"reasoning-grpo {__version__}, PyTorch {torch.__version__}",
        "other_software_stack": ", ".join([f"Python {platform.python_version()}", *_versions(packages)]),
        "operating_system": platform.platform(),
        "sw_notes": "",
    }


def _versions(modules: list[str]) -> list[str]:
    providers = packages_distributions()  # a CPU build of vLLM has another name
    return [f"{name} {version(name)}" for module in modules for name in providers[module][:1]]
