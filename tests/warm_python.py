"""Start programs as forks of one parent that has already done their imports, which take 5 to 20 s in each process.

torchrun starts its ranks with PYTHON_EXEC. Here that is a proxy, which hands its arguments, environment and streams to
a fork, passes signals on, and ends as the fork does.

Forks share a hash seed and their imports, and a fork always ends with its proxy. So a test of imports, or of which
processes outlive their launcher, must not use them.
"""

import gc
import io
import json
import os
import resource
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

READ_ONCE = ["PYTHONPATH", "HF_HUB_CACHE"]  # those that some tests change


@contextmanager
def serving(preload, environment, wrapper=()):
    """Yield the proxy's path.

    `preload` names a function of preloading.py. Libraries that read a variable on import read it from `environment`.
    The parent runs under the command `wrapper`, such as one that enters a namespace.
    """
    with tempfile.TemporaryDirectory() as folder:  # pytest's may be too long for a socket's address
        address, script = f"{folder}/socket", Path(folder, "python")
        script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", __file__, address])} "$@"\n')
        script.chmod(0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            program = [*wrapper, sys.executable, "-P", "-u", __file__, preload]
            server = subprocess.Popen(program, stdin=listener, env=environment)
        try:
            yield str(script)
        finally:
            server.kill()
            server.wait()


def fork_of(pid):
    """Return the id of the process that does this one's work: its fork if it is a proxy, and otherwise its own."""
    arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    if arguments[1:4] != ["-I", "-S", __file__]:
        return pid
    return int(Path(f"{arguments[4]}.{pid}").read_text())


def proxy(address, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {
        "address": address,
        "proxy": os.getpid(),
        "arguments": arguments,
        "environment": dict(os.environ),
        "folder": str(Path.cwd()),
        "file_size_limits": resource.getrlimit(resource.RLIMIT_FSIZE),
        "is_under_nohup": signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
    }
    connection.sendall(json.dumps(request).encode() + b"\n")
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


def parent_of(pid):
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return 1


def serve(preload):
    select.select([0], [], [])  # import nothing unless a test needs it
    given = dict(os.environ)
    gc.disable()
    runpy.run_path(str(Path(__file__).with_name("preloading.py")))[preload]()
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - given.items())

    streams, request = next_fork()
    environment = request["environment"]
    Path(f"{request['address']}.{request['proxy']}").write_text(str(os.getpid()))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    # The old ones remember that their files could seek.
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(number, "w", False), write_through=True) for number in (1, 2))
    for name in READ_ONCE:
        if environment.get(name) != given.get(name):
            sys.exit(f"A fork would ignore {name}. Use `warm_environment` in this test.")
    os.environ.clear()
    os.environ.update(environment | set_by_imports)
    tempfile.tempdir = None  # so that it reads TMPDIR again
    os.chdir(request["folder"])
    resource.setrlimit(resource.RLIMIT_FSIZE, request["file_size_limits"])
    signal.signal(signal.SIGHUP, signal.SIG_IGN if request["is_under_nohup"] else signal.SIG_DFL)
    os.getppid = lambda: parent_of(request["proxy"])  # a rank ends when this is not its launcher

    import numpy as np
    import torch

    np.random.seed()  # as in a new process, no two ranks draw alike unless we seed them
    torch.seed()
    torch._dynamo.config.disable = environment.get("TORCH_COMPILE_DISABLE") == "1"
    run_program([argument for argument in request["arguments"] if argument != "-u"])


def run_program(arguments):
    """Run a script, or with -m a module, as Python's command line does."""
    if arguments[0] != "-m":
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")
        return
    module, *sys.argv[1:] = arguments[1:]
    sys.path.insert(0, str(Path.cwd()))
    for name in (module, f"{module}.__main__"):  # runpy warns of a program that has been imported
        if not hasattr(sys.modules.get(name), "__path__"):
            sys.modules.pop(name, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        proxy(*sys.argv[1:])
    else:
        serve(sys.argv[1])
