"""Usage: python -m tests.soak [FAULTS] [SEED]. Not part of .ci/run, since 50 faults take a quarter of an hour.

It kills, freezes or signals a random process of a run at a random moment, resumes, and does so again until the run
finishes. Each run must end with the weights and the records of an unbroken one, and no attempt may leave a process.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from tests import comparing, miniature
from tests.processes import DEADLINE, command, is_alive

LAYOUTS = {"shared": ["system.ranks=2"], "separate": ["system.ranks=2", "system.rollout_ranks=1", "rollout.max_lag=1"]}
SIGNALS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
STEPS, STALL_SECONDS = 24, 8


def attempt(arguments, folder, noise, tally):
    """Returns whether the run finished."""
    program = [sys.executable, "-m", "reasoning_grpo", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(program, stdout=output, stderr=output) as launcher:
        root, family = psutil.Process(launcher.pid), set()

        def wait_until(condition, seconds=DEADLINE):
            deadline = time.monotonic() + seconds
            while launcher.poll() is None and not condition() and time.monotonic() < deadline:
                with suppress(psutil.Error):
                    family.update(root.children(recursive=True))
                time.sleep(0.02)

        # One in five strikes during the start, and the others while the run trains and saves.
        if noise.random() < 0.2:
            wait_until(lambda: False, noise.uniform(0.5, 8))
        else:
            wait_until(lambda: "\nstep" in os.pread(output.fileno(), 10**6, 0).decode(errors="replace"))
            wait_until(lambda: False, noise.uniform(0, 2))
        if launcher.poll() is None:
            victim, number = noise.choice([root, *sorted(family, key=lambda one: one.pid)]), noise.choice(SIGNALS)
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
                tally[f"{number.name} to {'the launcher' if victim == root else 'a rank'}"] += 1
            if victim == root and number == signal.SIGSTOP:  # nothing watches the launcher, so it is thawed
                time.sleep(noise.uniform(0, STALL_SECONDS))
                root.resume()
        wait_until(lambda: False, 90)
        hung = launcher.poll() is None
        launcher.kill()
        deadline = time.monotonic() + 10
        while any(is_alive(one.pid) for one in family) and time.monotonic() < deadline:
            time.sleep(0.1)
        output.seek(0)
        said = output.read()
    assert not hung, f"The run hung:\n{said}"
    assert not any(is_alive(one.pid) for one in family), f"A process was left:\n{said}"
    assert launcher.returncode != 2, said
    return launcher.returncode == 1 and (folder / f"checkpoints/step_{STEPS:06}").exists()


def main(faults=50, seed=0):
    noise, tally, runs = random.Random(seed), Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        os.environ |= {"REASONING_GRPO_DATA": str(root / "prepared"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        common = ["run", miniature.save_benchmark(root, miniature.save_model("qwen3_moe", root / "model"))]
        common += [f"max_steps={STEPS}", "eval.first_samples=9999", "eval.target=1", "optimizer.learning_rate=1e-5"]
        common += ["system.checkpoint_every=2", f"system.stall_seconds={STALL_SECONDS}", "resume=true"]
        for name, layout in LAYOUTS.items():
            assert command(*common, *layout, f"output_dir={root / name}").returncode == 1
        for name in cycle(LAYOUTS):
            folder, runs = root / f"run-{runs}", runs + 1
            arguments = [*common, *LAYOUTS[name], f"output_dir={folder}"]
            while tally.total() < faults and not attempt(arguments, folder, noise, tally):
                pass
            if tally.total() >= faults:
                assert (last := command(*arguments)).returncode == 1, last.stderr
            comparing.assert_identical(folder, root / name)
            assert (audit := command("audit", folder)).returncode == 0, audit.stdout
            print(f"Run {runs} ({name}) equals the unbroken one. Faults so far: {tally.total()}", flush=True)
            if tally.total() >= faults:
                break
    print(json.dumps({"runs": runs, "faults": tally.total(), "by_kind": dict(sorted(tally.items()))}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
