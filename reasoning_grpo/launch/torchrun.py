"""Starting this host's ranks, and turning the way they end into one message."""

import json
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import STORE_VARIABLE
from reasoning_grpo.errors import BadInput, BenchmarkError, Interrupted, RunFailed
from reasoning_grpo.launch.nodes import Node

# Large host tensors get huge pages and go back to the system when freed; small ones reuse the heap.
# With glibc's defaults, a CPU step loses time to page faults and memory to fragmentation.
ALLOCATOR_SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # the same for oneDNN's packed weights
    "MALLOC_MMAP_THRESHOLD_": str(3 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}
SECONDS_TO_MEET = 1800
SECONDS_TO_SAVE = 1800  # after SIGTERM, to finish the step and write a checkpoint


def rank_environment(ranks: int, alone: bool = True) -> dict[str, str]:
    """Defaults for the ranks of one host. Whatever the user has set wins."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SECONDS_TO_SAVE),
        "PYTHONWARNINGS": "ignore::FutureWarning",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    if alone:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        defaults |= {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "VLLM_HOST_IP": "127.0.0.1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # that store would listen on every interface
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


def _cluster_options(system: SystemConfig, node: Node, scratch: str) -> list[str]:
    return [
        f"--nnodes={system.nodes}",
        f"--nproc-per-node={system.ranks_per_node}",
        f"--node-rank={node.number}",
        f"--log-dir={scratch}/logs",
        f"--master-addr={node.first_address}",
        f"--master-port={node.first_port}",
        f"--rdzv-conf=timeout={SECONDS_TO_MEET}",
    ]


def run_ranks(system: SystemConfig, node: Node, arguments: Sequence[str]) -> None:
    """Run `reasoning_grpo.launch.rank` under torchrun, until all ranks finish or one fails."""
    # Each of torchrun's loggers sets its own level, and would tell of a failure again, at length.
    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="reasoning-grpo-") as scratch, _process_restored():
        reports = Path(scratch) / "reports"
        reports.mkdir()
        os.environ.update(rank_environment(system.ranks_per_node, alone=system.nodes == 1))
        if system.nodes == 1:
            os.environ[STORE_VARIABLE] = f"{scratch}/store"
            options = one_host_options(system.ranks, scratch)
        else:
            options = _cluster_options(system, node, scratch)
        try:
            torchrun.run(torchrun.parse_args([*options, "-m", "reasoning_grpo.launch.rank", *arguments, str(reports)]))
        except SignalException as error:
            saved = [str(report) for report in _reported(reports) if isinstance(report, Interrupted)]
            raise Interrupted(saved[0] if saved else f"Stopped by {error.sigval.name}.") from error
        except ChildFailedError as error:
            raise _first_cause(system, error, reports) from error
        except DistError as error:
            raise RunFailed(
                f"The nodes lost touch at {node.first_address}:{node.first_port} ({str(error).splitlines()[0]}). "
                "Check that every node started, and that the port is free."
            ) from error


@contextmanager
def _process_restored() -> Iterator[None]:
    """torchrun leaves its signal handlers behind, and the next job may need another environment."""
    environment = dict(os.environ)
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _reported(reports: Path) -> list[BenchmarkError]:
    """What the ranks said as they ended, earliest first."""
    kinds = {kind.__name__: kind for kind in (BadInput, RunFailed, Interrupted)}
    written = [json.loads(report.read_bytes()) for report in sorted(reports.iterdir()) if report.stat().st_size]
    return [kinds[kind](message) for kind, message in written]


def _first_cause(system: SystemConfig, error: ChildFailedError, reports: Path) -> Exception:
    first_rank, first = error.get_first_failure()
    for rank, failure in error.failures.items():
        # torchrun itself sends SIGTERM to the survivors, and SIGKILL to any that is left after 30 seconds.
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM and failure.timestamp < first.timestamp + 20:
            hint = " If memory ran out, lower system.micro_batch_tokens or system.engine_sequences."
            hint = hint if failure.exitcode == -signal.SIGKILL else ""
            return RunFailed(f"{system.rank_name(rank)} was killed by {failure.signal_name()}.{hint}")
    if reported := _reported(reports):
        return reported[0]
    return RunFailed(f"{system.rank_name(first_rank)} ended with status {first.exitcode}.")
