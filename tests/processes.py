"""Real processes for tests: the command line, and ranks under torchrun."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
DEADLINE = 600  # a hang fails the test


def python():
    """This interpreter, unless the `warm_start` fixture has put its proxy in place."""
    return os.environ.get("PYTHON_EXEC", sys.executable)


def command(*arguments, **options):
    program = [python(), "-m", "reasoning_grpo", *map(str, arguments)]
    return subprocess.run(program, capture_output=True, text=True, timeout=DEADLINE, **options)


def start(*arguments, **options):
    program = [sys.executable, "-m", "reasoning_grpo", *map(str, arguments)]
    return subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@contextmanager
def running(*arguments, until="step"):
    """A launcher that has printed `until`, and its descendants, none of which may outlive the block."""
    with start(*arguments, env=os.environ | {"PYTHON_EXEC": sys.executable}) as launcher:  # never a proxy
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


@contextmanager
def nodes(count, *arguments):
    """A launcher for each node of a job on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    # Under tensor parallelism vLLM would spend a minute compiling one mask.
    environment = os.environ | meeting | {"TORCH_COMPILE_DISABLE": "1"}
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
    """Process ids, read from /proc."""
    children = [int(c) for task in Path(f"/proc/{pid}/task").glob("*/children") for c in task.read_text().split()]
    return [one for child in children if is_alive(child) for one in (child, *live_descendants(child))]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
