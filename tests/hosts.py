"""Two test hosts in network namespaces, joined by a cable. Each one's own name resolves to loopback, as on Debian."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.processes import DEADLINE, ROOT, python, warm_environment

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # set aside for examples, and here on a cable that leads nowhere else


@contextmanager
def two_hosts(folder):
    """Yields a function that runs one command on both, and returns their processes."""
    spaces = [f"grpo-{os.getpid()}-{node}" for node in (0, 1)]
    environments = []

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True)

    def entrance(node):
        """Return the command that runs another on this host."""
        enter = f'hostname node{node} && mount --bind "$0" /etc/hosts && exec "$@"'
        return ["ip", "netns", "exec", spaces[node], "unshare", "--uts", "sh", "-c", enter, folder / f"hosts-{node}"]

    def on_both(*arguments):
        launchers = []
        for node, environment in enumerate(environments):
            program = [*entrance(node), python(environment), "-m", "reasoning_grpo", *map(str, arguments)]
            output = (folder / f"out-{node}").open("w+"), (folder / f"err-{node}").open("w+")
            launchers.append(subprocess.Popen(program, env=environment, cwd=ROOT, stdout=output[0], stderr=output[1]))
        try:
            statuses = [launcher.wait(DEADLINE) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.kill()
        return [
            subprocess.CompletedProcess(
                [], status, *((folder / f"{name}-{node}").read_text() for name in ("out", "err"))
            )
            for node, status in enumerate(statuses)
        ]

    try:
        for space in spaces:
            ip("netns", "add", space)
        ip("-n", spaces[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", spaces[1])
        for space, address in zip(spaces, ADDRESSES, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", space, "link", "set", link, "up")
        with ExitStack() as warm_starts:
            for node in (0, 1):
                names = f"127.0.0.1 localhost\n127.0.1.1 node{node}\n{ADDRESSES[1 - node]} node{1 - node}\n"
                (folder / f"hosts-{node}").write_text(names)
                place = {"NODE_RANK": str(node), "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
                environments.append(warm_starts.enter_context(warm_environment(os.environ | place, entrance(node))))
            yield on_both
    finally:
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space])
