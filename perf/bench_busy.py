"""Whether OpenMP's spinning threads slow `tiny` on a busy machine, and what less spinning costs on a quiet one.

One process for each setting holds an engine and a trainer. They take turns at the same work, so that the machine's
drift hits all alike. The last line of stdout is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.runtime.launch.context import rank_context
from reasoning_grpo.runtime.launch.stages import start_learner, start_workers
from reasoning_grpo.runtime.launch.torchrun import rank_environment
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

WORK = ["division=open", "system.engine=transformers", "rollout.max_new_tokens=8", "bench.prompt_tokens=32"]
WORK += ["prompts_per_step=3"]


def serve() -> None:
    """Does the same small step for each line on stdin, and answers with its seconds."""
    config = load_config("tiny", WORK)
    folder = fetch_model(config.model)
    with join_job(config.system) as job:
        rank = rank_context(config, RunFolder(folder), folder, job)
        workers = start_workers(rank, FixedEnvironment(config, folder), for_training=False)
        learner = start_learner(rank, guard=None)
        for _ in sys.stdin:
            start = time.perf_counter()
            batches, counts = learner.deal(workers.rounds.groups(1, synthetic_order(config)))
            learner.forward_backward(batches, counts["loss_tokens"])
            print(time.perf_counter() - start, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--spins",
        nargs="+",
        default=["300000", "3000", "1000", "300"],
        help="GOMP_SPINCOUNT; the first is OpenMP's own",
    )
    parser.add_argument(
        "--rounds", type=int, default=12, choices=range(4, 1000), metavar="N", help="on the quiet machine"
    )
    options = parser.parse_args()
    result = {}
    with ExitStack() as stack:
        scratch, servers = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for spins in options.spins:
            place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: f"{scratch}/{spins}"}
            environment = rank_environment(1) | place | {"GOMP_SPINCOUNT": spins, "SERVE": "1"}
            server = subprocess.Popen([sys.executable, __file__], env=environment, stdin=-1, stdout=-1, bufsize=0)
            servers[spins] = stack.enter_context(server)

        def turns(rounds: int) -> list[dict[str, float]]:
            return [{spins: _ask(server) for spins, server in servers.items()} for _ in range(rounds)]

        turns(1)
        quiet = turns(options.rounds)
        rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(rival.kill)
        busy, first = turns(options.rounds // 4), options.spins[0]
        for spins in servers:
            result[spins] = {
                "quiet_seconds": median(one[spins] for one in quiet),
                "quiet_ratio": median(one[spins] / one[first] for one in quiet),
                "busy_ratio": median(one[spins] for one in busy) / median(one[first] for one in quiet),
            }
    print(json.dumps(result))


def _ask(server: subprocess.Popen[bytes]) -> float:
    assert server.stdin
    assert server.stdout
    server.stdin.write(b"\n")
    return float(server.stdout.readline())


if __name__ == "__main__":
    serve() if "SERVE" in os.environ else main()
