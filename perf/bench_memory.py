"""Measure a trainer's peak memory on 1, 2 and 4 ranks, beside the estimate of `reasoning-grpo plan`.

Usage: bench_memory.py [BENCHMARK] [key=value ...]. One more rank generates, so no engine is counted.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = [sys.executable, "-m", "reasoning_grpo"]
# Two steps that train on every sample, so that Adam's state is there during the second.
SHORT = ["division=open", "seed=1", "max_steps=2", "data.eval_limit=1", "prompts_per_step=8", "selection.bounds=null"]


def main() -> None:
    for trainers in (1, 2, 4):
        layout = [f"system.ranks={trainers + 1}", "system.rollout_ranks=1", "system.skip_zero_advantage=false"]
        settings = [*sys.argv[1:], *SHORT, *layout]
        plan = subprocess.run([*COMMAND, "plan", "--json", *settings], stdout=subprocess.PIPE, check=False)
        estimate = sum(json.loads(plan.stdout)["gib"]["training"].values())
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*COMMAND, "run", *settings, f"output_dir={folder}"], stdout=sys.stderr, check=False)
            peak = max(json.loads((Path(folder) / "memory.json").read_bytes())["peak_gib_by_rank"][:trainers])
        print(
            json.dumps({"trainers": trainers, "peak_gib": round(peak, 2), "plan_gib": round(estimate, 2)}), flush=True
        )


if __name__ == "__main__":
    main()
