"""Time a step of `tiny` with ten times the prompts. The last line of stdout is JSON."""

import json

from measuring import run_ours

# The weights stay where they are, so that all steps do similar work.
STEADY = ["division=open", "seed=1", "optimizer.learning_rate=1e-12", "eval.first_samples=1000000", "data.eval_limit=1"]
# With its batch full in both runs, the engine adds nothing to the growth of memory.
ENGINE = ["system.engine=transformers", "system.engine_sequences=64"]


def main() -> None:
    large = run_ours([*STEADY, *ENGINE, "prompts_per_step=80", "max_steps=2"])
    small = run_ours([*STEADY, *ENGINE, "prompts_per_step=8", "max_steps=7"])
    metrics = {
        name: {"step_seconds": run.step_seconds, "peak_gb": run.peak_gb}
        for name, run in (("8_prompts", small), ("80_prompts", large))
    }
    ratios = {"time_ratio": large.step_seconds / small.step_seconds, "memory_ratio": large.peak_gb / small.peak_gb}
    print(json.dumps(ratios | metrics))


if __name__ == "__main__":
    main()
