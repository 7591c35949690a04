"""Start this host's ranks, and turn the way they end into one message."""

import logging
import os
import pickle
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from reasoning_grpo.config.schema import Config, SystemConfig
from reasoning_grpo.distributed.job import STORE_VARIABLE
from reasoning_grpo.errors import (
    BenchmarkError,
    Interrupted,
    LostPeer,
    OutOfMemory,
    RunFailed,
    error_from_json,
    first_line,
)
from reasoning_grpo.launch.nodes import SECONDS_TO_MEET, Node
from reasoning_grpo.launch.rank import CALL, REPORTS, RESULT, Call
from reasoning_grpo.launch.supervision import RANK_MODULE, Supervision
from reasoning_grpo.launch.watchdog import HANG, Watchdog
from reasoning_grpo.output.power_meter import metering

# Large host tensors get huge pages and go back to the system when freed; small ones reuse the heap.
# With glibc's defaults, a CPU step loses time to page faults and memory to fragmentation.
ALLOCATOR_SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # the same for oneDNN's packed weights
    "MALLOC_MMAP_THRESHOLD_": str(3 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}
BEATS_IN_A_STALL = 30
LEFT_TO_TORCHRUN = signal.SIGUSR2  # it insists on handling one; `Supervision` takes those that matter


def rank_environment(ranks: int, alone: bool = True) -> dict[str, str]:
    """Return the environment of one host's ranks. Whatever the user has set wins."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore::FutureWarning",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "TRITON_F32_DEFAULT": "ieee",  # or fp32 would be TF32 in Triton's attention
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # it would build its kernels with an nvcc that few hosts have
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    if "OMP_WAIT_POLICY" not in os.environ:
        # OpenMP's own 300,000 spins burn a core's turn on a busy machine, in a wait for the thread that has none.
        defaults["GOMP_SPINCOUNT"] = "1000"
    if alone:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        defaults |= {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "VLLM_HOST_IP": "127.0.0.1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # that store would listen on every interface
        }
    # W&B would upload a rank's output before the launcher has removed secrets from it.
    return defaults | ALLOCATOR_SETTINGS | dict(os.environ) | {"WANDB_CONSOLE": "off"}


def one_host_options(ranks: int, scratch: str) -> list[str]:
    """Return torchrun's options. The rendezvous is a file, so two jobs at once cannot collide on a port."""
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
        f"--master-addr={node.main_address}",
        f"--master-port={node.main_port}",
        f"--rdzv-conf=timeout={SECONDS_TO_MEET}",
    ]


def run_ranks(call: Call, node: Node) -> Any:
    """Run `reasoning_grpo.launch.rank` under torchrun, until all ranks finish or one fails. See `run_job`."""
    system = call.config.system
    # Each of torchrun's loggers sets its own level, and would tell of a failure again, at length.
    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="reasoning-grpo-") as scratch, _process_restored():
        folder, reports, result = call.folder, Path(scratch) / REPORTS, Path(scratch) / RESULT
        reports.mkdir()
        for name in [name for name in os.environ if name.startswith("PET_")]:
            del os.environ[name]  # torchrun would take it for an option, such as to restart a run that failed
        os.environ.update(rank_environment(system.ranks_per_node, alone=system.nodes == 1))
        if system.nodes == 1:
            os.environ[STORE_VARIABLE] = f"{scratch}/store"
            options, heartbeats = one_host_options(system.ranks, scratch), Path(scratch) / "heartbeats"
        else:
            options, heartbeats = _cluster_options(system, node, scratch), folder.heartbeats
        if system.numa_binding:
            options.append(f"--numa-binding={system.numa_binding}")
        if node.is_main:
            shutil.rmtree(heartbeats, ignore_errors=True)  # those of an attempt that failed
        beat = system.stall_seconds / BEATS_IN_A_STALL
        watchdog = Watchdog(system, heartbeats)
        supervision = Supervision(watchdog, beat)
        program = [f"--signals-to-handle={LEFT_TO_TORCHRUN.name}", "-m", RANK_MODULE, scratch]
        try:
            with supervision:
                if system.nodes > 1:
                    node.launchers.require_shared(folder.path)
                    # Only node 0 has chosen the seed, and has read what a resumed run began with.
                    configs = node.launchers.all_gather(call.config.model_dump() if node.is_main else None)
                    call = call._replace(config=Config.model_validate(configs[0]))
                (Path(scratch) / CALL).write_bytes(pickle.dumps(call))
                supervision.depend_on(Path(scratch) / CALL, reports)
                if call.is_metered:
                    supervision.enter_context(metering(system, folder.power(node.number)))
                torchrun.run(torchrun.parse_args([*options, *program, *map(str, (heartbeats, beat, os.getpid()))]))
        except ChildFailedError as error:
            if not supervision.hang and (found := heartbeats / HANG).exists():  # another node's watchdog was first
                raise error_from_json(found.read_bytes()) from error
            if supervision.hang:
                with suppress(OSError), folder.tracebacks.open("a", encoding="utf-8") as file:
                    file.write(watchdog.all_stacks())
                raise supervision.hang from error
            if not supervision.signal:
                raise _first_cause(system, error, reports) from error
        except DistError as error:
            raise LostPeer(
                f"The nodes lost touch at {node.main_address}:{node.main_port} ({first_line(error)}).",
                "Check that every node started, and that the port is free.",
            ) from error
        else:
            if node.is_main:
                shutil.rmtree(heartbeats, ignore_errors=True)
        if supervision.signal:
            saved = (report for report in _reported(reports) if isinstance(report, Interrupted))
            raise next(saved, Interrupted(f"Stopped by {supervision.signal.name}."))
        return pickle.loads(result.read_bytes()) if node.is_main else None


@contextmanager
def _process_restored() -> Iterator[None]:
    """Restore the environment and the signal handler that torchrun leaves behind, for the next job."""
    environment, handler = dict(os.environ), signal.getsignal(LEFT_TO_TORCHRUN)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        signal.signal(LEFT_TO_TORCHRUN, handler)


def _reported(reports: Path) -> list[BenchmarkError]:
    """Return the errors that the ranks reported, earliest first."""
    return [error_from_json(report.read_bytes()) for report in sorted(reports.iterdir()) if report.stat().st_size]


def _first_cause(system: SystemConfig, error: ChildFailedError, reports: Path) -> Exception:
    first_rank, first = error.get_first_failure()
    for rank, failure in error.failures.items():
        # torchrun itself sends SIGTERM to the survivors, and SIGKILL to any that is left after 30 seconds.
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM and failure.timestamp < first.timestamp + 20:
            cause = f"{system.rank_name(rank)} was killed by {failure.signal_name()}."
            if failure.exitcode == -signal.SIGKILL:
                fix = "If memory ran out, lower system.micro_batch_tokens or system.engine_sequences."
                return OutOfMemory(cause, fix)
            return RunFailed(cause)
    if reported := _reported(reports):
        return reported[0]
    how = f"was killed by {first.signal_name()}" if first.exitcode < 0 else f"ended with status {first.exitcode}"
    return RunFailed(f"{system.rank_name(first_rank)} {how}.")
