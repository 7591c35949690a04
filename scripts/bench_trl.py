"""Our loop against TRL's GRPOTrainer on `tiny`, in turn, each in a process of its own.

Needs `scripts/install.sh --trl`. Progress goes to stderr; the last line of stdout is JSON.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from measuring import Run, measure_run, run_tiny

from reasoning_grpo.config import load_config
from reasoning_grpo.launch.torchrun import ALLOCATOR_SETTINGS

SELECTION_OFF = ["division=open", "selection.group_size=8", "selection.strategy=first", "selection.bounds=null"]
NO_EVALUATION = ["eval.first_samples=1000000", "data.eval_limit=1"]


def run_trl(micro_batch: int, overrides: list[str]) -> Run:
    return measure_run([sys.executable, str(Path(__file__).with_name("trl_baseline.py")), str(micro_batch)], overrides)


def compare_steps(steps: int, micro_batches: list[int], engine: str) -> dict[str, Any]:
    work = [*SELECTION_OFF, *NO_EVALUATION, "seed=1", f"max_steps={steps + 1}", engine]

    def reported(name: str, run: Run) -> Run:
        length = run.mean("completion_length")
        print(
            f"{name:24} {run.step_seconds:6.1f} s a step  {run.peak_gb:.2f} GB  {length:.1f} tokens an answer",
            flush=True,
        )
        return run

    ours = reported("ours", run_tiny(work))
    trials = {size: reported(f"TRL, micro-batch {size}", run_trl(size, work)) for size in micro_batches}
    unskipped = reported("ours, skipping nothing", run_tiny([*work, "system.skip_zero_advantage=false"]))
    best = min(trials, key=lambda size: trials[size].step_seconds)
    return {
        "step_speedup": trials[best].step_seconds / ours.step_seconds,
        "step_speedup_without_skipping": trials[best].step_seconds / unskipped.step_seconds,
        "trl_micro_batch": best,
        **{
            name: {"step_seconds": run.step_seconds, "peak_gb": run.peak_gb}
            for name, run in {"ours": ours, "ours_without_skipping": unskipped, "trl": trials[best]}.items()
        },
    }


def compare_to_target(seeds: list[int], micro_batch: int, engine: str) -> dict[str, Any]:
    target = load_config("tiny").eval.target

    def reported(name: str, seed: int, run: Run) -> dict[str, Any]:
        last = run.steps[-1]
        reached, seconds = last.get("eval_accuracy", 0) >= target, last["elapsed_seconds"]
        outcome = "reached" if reached else "MISSED"
        print(
            f"{name:4} seed {seed}: {outcome} at step {last['step']} in {seconds:.0f} s, {run.peak_gb:.2f} GB",
            flush=True,
        )
        return {"seed": seed, "reached": reached, "steps": last["step"], "seconds": seconds, "peak_gb": run.peak_gb}

    ours, theirs = [], []
    for seed in seeds:
        ours.append(reported("ours", seed, run_tiny([f"seed={seed}", engine])))
        theirs.append(reported("TRL", seed, run_trl(micro_batch, [f"seed={seed}"])))
    ratio = fmean(run["seconds"] for run in theirs) / fmean(run["seconds"] for run in ours)
    all_reached = all(run["reached"] for run in ours + theirs)
    return {"target_speedup": ratio if all_reached else None, "ours_to_target": ours, "trl_to_target": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=3, choices=range(1, 41), metavar="N", help="timed after one warm-up"
    )
    parser.add_argument(
        "--trl-micro-batches", type=int, nargs="+", default=[8, 16, 32], choices=[2**n for n in range(7)]
    )
    parser.add_argument("--engine", default="transformers", choices=["transformers", "vllm"], help="ours")
    parser.add_argument("--to-target", action="store_true", help="also time whole runs, ours with its own selection")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    if importlib.util.find_spec("trl") is None:
        parser.error("TRL is not installed. Run scripts/install.sh --trl.")

    for overrides in ([], [*SELECTION_OFF, *NO_EVALUATION]):  # so that no measured process prepares data
        subprocess.run([sys.executable, "-m", "reasoning_grpo", "prepare", *overrides], stdout=sys.stderr, check=True)
    os.environ.update(ALLOCATOR_SETTINGS)  # TRL gets them too
    engine = f"system.engine={options.engine}"
    result = compare_steps(options.steps, options.trl_micro_batches, engine)
    if options.to_target:
        result |= compare_to_target(options.seeds, result["trl_micro_batch"], engine)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
