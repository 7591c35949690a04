"""Measure the guard's share of a step of `tiny` with segments, on vLLM. The last line of stdout is JSON.

It runs a few real steps in this process, and times the probe on both sides and the reading back of the weights.
Any key=value is passed on, such as system.precision=bfloat16.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from reasoning_grpo.config import changed, load_config
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.distributed.job import STORE_VARIABLE
from reasoning_grpo.launch.torchrun import rank_environment

WORK = ["division=open", "system.engine=vllm", "rollout.segments=4", "rollout.max_lag=3", "seed=1", "max_steps=7"]
NO_EVALUATION = ["eval.first_samples=1000000", "data.eval_limit=1"]


def measure(scratch: Path) -> dict[str, Any]:
    from reasoning_grpo.distributed.job import join_job
    from reasoning_grpo.launch import inputs, tasks
    from reasoning_grpo.launch.stages import rank_context
    from reasoning_grpo.output.folder import RunFolder
    from reasoning_grpo.rollout.manager import RolloutManager
    from reasoning_grpo.rollout.vllm import readback as vllm_readback
    from reasoning_grpo.training.learner import Learner

    # With a checkpoint to keep, the last steps generate as much as the others.
    config = changed(
        load_config("tiny", [*WORK, *NO_EVALUATION, "system.checkpoint_last=true"]), read_changes(sys.argv[1:])
    )
    ready, folder = inputs.ready_inputs(config, for_training=True), RunFolder(scratch)
    seconds: dict[str, float] = defaultdict(float)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            if folder.metrics.exists():  # the first step runs several rounds, and is left out
                seconds[name] += time.perf_counter() - start
            return result

        return call

    for name, owner, method in (
        ("probe_generation", RolloutManager, "probe"),
        ("probe_scoring", Learner, "probe_mismatch"),
        ("readback", vllm_readback._Columns, "keep"),
        ("readback", vllm_readback.Readback, "require_loaded"),
    ):
        patch.object(owner, method, timed(name, getattr(owner, method))).start()
    shutil.copytree(ready.data.folder, folder.data.folder)
    with join_job(config.system) as job:
        tasks.run(rank_context(config, folder, ready.model_folder, job))

    steps = [json.loads(line) for line in folder.metrics.read_text().splitlines()[1:]]
    total = sum(step["step_seconds"] - step["evaluation_seconds"] for step in steps)
    return {
        "step_seconds": total / len(steps),
        "share": sum(seconds.values()) / total,
        **{f"{name}_seconds": spent / len(steps) for name, spent in seconds.items()},
        "largest_gap": max(step["logprob_gap"] for step in steps),
    }


def main() -> None:
    if "RANK" not in os.environ:  # the allocator's settings are read when a process starts
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        os.execve(sys.executable, [sys.executable, *sys.argv], rank_environment(1) | alone)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[STORE_VARIABLE] = f"{scratch}/store"
        print(json.dumps(measure(Path(scratch))))


if __name__ == "__main__":
    main()
