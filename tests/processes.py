"""Real processes for tests: the command line, and ranks under torchrun."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests import warm_python

ROOT = Path(__file__).parents[1]
DEADLINE = 600  # a hang fails the test


def python(environment=None):
    """This interpreter, unless a warm start has put its proxy in place."""
    return (environment or os.environ).get("PYTHON_EXEC", sys.executable)


@contextmanager
def warm_python_of(preload, environment, wrapper=()):
    """Yield an interpreter that starts programs warm, or else this one. See `warm_python.serving`."""
    import torch

    from reasoning_grpo.launch.torchrun import rank_environment

    if sys.platform != "linux" or torch.accelerator.is_available():  # a fork cannot use a device that its parent saw
        yield sys.executable
        return
    with warm_python.serving(preload, rank_environment(2) | environment, wrapper) as proxy:
        yield proxy


@contextmanager
def warm_environment(environment, wrapper=()):
    """Yield this environment, with warm starts of its own, for a test that changes what imports find or read."""
    with warm_python_of("libraries", environment, wrapper) as interpreter:
        yield environment | {"PYTHON_EXEC": interpreter}


def command(*arguments, **options):
    program = [python(options.get("env")), "-m", "reasoning_grpo", *map(str, arguments)]
    return subprocess.run(program, capture_output=True, text=True, timeout=DEADLINE, **options)


def start(*arguments, **options):
    program = [python(options.get("env")), "-m", "reasoning_grpo", *map(str, arguments)]
    return subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@contextmanager
def running(*arguments, until="step"):
    """A launcher that has printed `until`, and its descendants, none of which may outlive the block."""
    with start(*arguments) as launcher:
        try:
            assert any(line.startswith(until) for line in launcher.stdout), launcher.stderr.read()
            descendants = live_descendants(launcher.pid)
            yield launcher, descendants
        finally:
            launcher.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_alive, descendants))


def kill_all(launcher, descendants):
    """End a job as a power cut would. It is stopped first, so that no process can react to another's end."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (launcher.pid, *descendants):
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def free_port():
    """Return a port in the state TIME_WAIT. A server can bind it, but for a minute no other socket is given it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return str(server.getsockname()[1])


@contextmanager
def nodes(count, *arguments):
    """A launcher for each node of a job on loopback."""
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    launchers = [start(*arguments, env=environment | {"NODE_RANK": str(node)}) for node in range(count)]
    try:
        yield launchers
    finally:
        for launcher in launchers:
            launcher.kill()


def on_ranks(ranks, module, *arguments):
    """Run a module of the tests under torchrun, and fail with its output if any rank fails."""
    from reasoning_grpo.distributed.job import STORE_VARIABLE
    from reasoning_grpo.launch.torchrun import one_host_options, rank_environment

    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run(
            [python(), "-m", "torch.distributed.run", *one_host_options(ranks, scratch), "-m", module]
            + [str(argument) for argument in arguments],
            env=rank_environment(ranks) | {STORE_VARIABLE: f"{scratch}/store"},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-9000:]


def live_descendants(pid):
    """Process ids, parents first. A proxy's fork counts as its child."""
    try:
        fork = warm_python.fork_of(pid)
        children = [fork] if fork != pid else [child.pid for child in psutil.Process(pid).children()]
    except (OSError, psutil.NoSuchProcess):  # it has just ended
        return []
    return [one for child in children if is_alive(child) for one in (child, *live_descendants(child))]


def rank_process(launcher, local_rank):
    """Return the process that torchrun started for a rank. Under a warm start, that is a proxy."""
    children = psutil.Process(warm_python.fork_of(launcher.pid)).children()
    (process,) = (child for child in children if child.environ().get("LOCAL_RANK") == str(local_rank))
    return process


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
