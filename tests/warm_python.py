"""Start programs as forks of one process that has already imported torch and Transformers, to save 7 s per rank.

torchrun starts its ranks with PYTHON_EXEC. Here that is a proxy, which hands its arguments, environment and streams to
a fork, passes signals on, and ends as the fork does. Each fork imports our own package and vLLM afresh.

Forks share a hash seed, and inherit no limit or namespace from their proxy. So a test of processes, signals or imports
must not use them.
"""

import gc
import importlib
import io
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

LIBRARIES = [
    "torch._inductor.config",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.nn.attention.flex_attention",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
READ_ONCE = ["PYTHONPATH", "HF_HUB_CACHE"]  # those that some tests change


@contextmanager
def serving(folder, environment):
    """Yield the proxy's path. Libraries that read a variable on import read it from this environment."""
    address, script = f"{folder}/socket", Path(folder, "python")
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", __file__, address])} "$@"\n')
    script.chmod(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen([sys.executable, "-P", "-u", __file__], stdin=listener, env=environment)
    try:
        yield str(script)
    finally:
        server.kill()
        server.wait()


def proxy(address, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd()), os.getppid()]).encode() + b"\n")
    replies = connection.makefile()
    fork = int(replies.readline())
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    if (status := int(replies.readline())) < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def next_fork():
    """Serve for ever. Only the forks return, each with its proxy's request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        while True:
            connection, _ = listener.accept()
            if not os.fork():
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection, connection.makefile() as requests:
        streams, request = socket.recv_fds(connection, 1, 3)[1], json.loads(requests.readline())
        if fork := os.fork():
            report_on(fork, connection)
    os.setsid()
    return streams, request


def report_on(fork, connection):
    """Send the fork's id and then its status. Kill its process group once the proxy is gone."""

    def end_with_proxy():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.killpg(fork, signal.SIGKILL)

    watcher = threading.Thread(target=end_with_proxy)
    watcher.start()
    with suppress(OSError):
        connection.sendall(b"%d\n" % fork)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    watcher.join()
    os._exit(0)


def serve():
    select.select([0], [], [])  # import nothing unless a test needs it
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    streams, (arguments, environment, folder, proxys_parent) = next_fork()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    # The old ones remember that their files could seek.
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(number, "w", False), write_through=True) for number in (1, 2))
    for name in READ_ONCE:
        if environment.get(name) != os.environ.get(name):
            sys.exit(f"A fork would ignore {name}. This test cannot use warm_start.")
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.getppid = lambda: proxys_parent  # a rank ends when this is not its launcher

    import numpy as np
    import torch

    np.random.seed()  # as in a new process, no two ranks draw alike unless we seed them
    torch.seed()
    torch._dynamo.config.disable = environment.get("TORCH_COMPILE_DISABLE") == "1"
    module, *sys.argv[1:] = arguments[arguments.index("-m") + 1 :]
    sys.path.insert(0, folder)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        proxy(*sys.argv[1:])
    else:
        serve()
