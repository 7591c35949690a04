"""Measure what turns cost: the tokens that an engine prefills in 8 turns, and a step of 30 turns against one of 3.

Progress goes to stderr; the last line of stdout is JSON.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from bench_trl import EPISODES, SELECTION_OFF, SMALL_MODEL
from measuring import Run, measure_run
from transformers import AutoConfig, AutoModelForCausalLM

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.launch.stages import rank_context, start_rollouts
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

# The same sampled tokens, and 232 tokens of replies, in 3 turns and in 30.
TURNS = {3: ["bench.turns=3", "bench.reply_tokens=116"], 30: ["bench.turns=30", "bench.reply_tokens=8"]}


def prefilled_share(model: Path, keys: list[str]) -> float:
    """Return the tokens prefilled ÷ those of the prompts and replies. Each episode has a prompt of its own."""
    config = load_config("tiny", keys)
    os.environ |= rank_environment(1) | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    os.environ[STORE_VARIABLE] = str(model / "store")
    with join_job(config.system) as job:
        rank = rank_context(config, RunFolder(model), model, job)
        rollouts = start_rollouts(rank, FixedEnvironment(config, model), for_training=False)
        assert rollouts.worker
        counts = count_prefills(rollouts.worker.engine)
        samples = rollouts.evaluate(synthetic_order(config).problems(1), per_problem=1)
        given = sum(len(one.prompt_ids) + len(one.completion.token_ids) - one.sampled_tokens for one in samples)
        rollouts.close()
    return sum(counts) / given


def count_prefills(engine: Any) -> list[int]:
    """Return a list that grows by the prompt tokens which the engine computes, and does not find in its cache."""
    counts: list[int] = []
    if engine.name == "vllm":
        step = engine.llm.llm_engine.step

        def counted_step() -> Any:
            results = step()
            counts.extend(len(one.prompt_token_ids) - one.num_cached_tokens for one in results if one.finished)
            return results

        engine.llm.llm_engine.step = counted_step
    else:
        decoder = engine._decoder
        prefill, fill = decoder.prefill, decoder.fill

        def counted_prefill(prompts: list[list[int]], cache: Any) -> Any:
            counts.extend(map(len, prompts))
            return prefill(prompts, cache)

        def counted_fill(inputs: Any, cache: Any) -> None:
            counts.append(inputs.numel())
            fill(inputs, cache)

        decoder.prefill, decoder.fill = counted_prefill, counted_fill
    return counts


def compare_turns(keys: list[str], steps: int, repeats: int) -> dict[str, float]:
    """Alternate the two, and take medians, so that a busy machine slows both alike."""
    bench = [sys.executable, "-m", "reasoning_grpo", "bench", "tiny", "--random-weights", f"--steps={steps}"]
    shared = [key for key in keys if not key.startswith(("bench.turns", "bench.reply_tokens"))]
    runs: dict[int, list[Run]] = {turns: [] for turns in TURNS}
    for _ in range(repeats):
        for turns, own in TURNS.items():
            runs[turns].append(measure_run(bench, [*shared, *own]))
    if len({run.mean("trained_tokens") for both in runs.values() for run in both}) > 1:
        sys.exit("The two did not do the same tokens, so their times cannot be compared.")
    result: dict[str, float] = {}
    for name in ("step_seconds", "peak_gb"):
        few, many = (median(getattr(run, name) for run in runs[turns]) for turns in TURNS)
        result |= {f"{name}_3": few, f"{name}_30": many, f"{name}_ratio": many / few}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="system.key=value")
    parser.add_argument("--engine", default="transformers", choices=["transformers", "vllm"])
    parser.add_argument("--steps", type=int, default=2, help="timed after one warm-up")
    parser.add_argument("--repeats", type=int, default=3, help="0 measures only the prefills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL_MODEL)).save_pretrained(model)
        keys = [*SELECTION_OFF, *EPISODES, f"model.name={model}", f"system.engine={options.engine}", *options.overrides]
        result = compare_turns(keys, options.steps, options.repeats) if options.repeats else {}
        result["prefilled_share"] = prefilled_share(Path(model), keys)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
