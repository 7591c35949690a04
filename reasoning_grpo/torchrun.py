"""Starting the ranks on one host, and turning the way they end into one message."""

import json
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.job import STORE_VARIABLE

# Large host tensors get huge pages and go back to the system when freed; small ones reuse the heap.
# With glibc's defaults, a CPU step loses time to page faults and memory to fragmentation.
ALLOCATOR_SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # the same for oneDNN's packed weights
    "MALLOC_MMAP_THRESHOLD_": str(3 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}


def require_devices(ranks: int) -> None:
    devices = torch.accelerator.device_count() if torch.accelerator.is_available() else None
    if devices is not None and ranks > devices:
        raise BadInput(f"system.ranks is {ranks}, but this host has {devices} accelerators. Lower it.")


def rank_environment(ranks: int) -> dict[str, str]:
    """Defaults for the ranks of one host. Whatever the user has set wins."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # that store would listen on every interface
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore::FutureWarning",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    return defaults | ALLOCATOR_SETTINGS | dict(os.environ)


def one_host_options(ranks: int, scratch: str) -> list[str]:
    """torchrun's options. It meets through a file, so two jobs at once cannot collide on a port."""
    return [
        "--nnodes=1",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
        f"--log-dir={scratch}/logs",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={scratch}/rendezvous",
    ]


def run_ranks(ranks: int, arguments: Sequence[str]) -> None:
    """Run `reasoning_grpo.rank` under torchrun, until all ranks finish or one fails."""
    # Each of torchrun's loggers sets its own level, and would tell of a failure again, at length.
    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="reasoning-grpo-") as scratch:
        reports = Path(scratch) / "reports"
        reports.mkdir()
        os.environ.update(rank_environment(ranks) | {STORE_VARIABLE: f"{scratch}/store"})
        options = one_host_options(ranks, scratch)
        try:
            torchrun.run(torchrun.parse_args([*options, "-m", "reasoning_grpo.rank", *arguments, str(reports)]))
        except SignalException as error:
            raise RunFailed(f"Stopped by {error.sigval.name}.") from error
        except ChildFailedError as error:
            raise _first_cause(error, reports) from error


def _first_cause(error: ChildFailedError, reports: Path) -> Exception:
    for rank, failure in error.failures.items():
        # torchrun itself sends SIGTERM to the survivors.
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            return RunFailed(
                f"Rank {rank} was killed by {failure.signal_name()}. If memory ran out, lower "
                "system.micro_batch_tokens or system.engine_sequences."
            )
    for report in sorted(reports.iterdir()):
        if report.stat().st_size:
            status, message = json.loads(report.read_bytes())
            return BadInput(message) if status == BadInput.exit_status else RunFailed(message)
    rank, failure = error.get_first_failure()
    return RunFailed(f"Rank {rank} ended with status {failure.exitcode}.")
