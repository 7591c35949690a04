"""As a program: what `replay` says of honest runs, and of forgeries that begin late. docs/reviewing.md has results.

python -m tests.replay.limits honest puzzle fp32 1 2 3
python -m tests.replay.limits forged long bfloat16 1 --from-step 50
"""

import argparse
import io
import os
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from reasoning_grpo.commands.run import run
from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.launch.torchrun import rank_environment
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.tools.review.replay.run import Extent, replay_log
from tests import miniature
from tests.conftest import ranks_in_this_process
from tests.replay import forgeries

# `deepscaler`'s recipe on a miniature model, at a rate that makes rounding differences grow within 100 steps.
LONG_RECIPE = [
    *("max_steps=100", "optimizer.learning_rate=2e-4", "system.micro_batch_tokens=20"),
    *("data.question_column=question", "system.engine=transformers"),
]
FORGERS = ["BetterOfTwo", "OneSeed", "SlightlyCool", "TopP", "OneFromAnotherSeed", "Hasty", "Jumping"]


def run_and_replay(recipe, settings, forger=None):
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        folder, plugged = Path(scratch, "run"), [forgeries.plugged_in(forger)] if forger else []
        given = ["division=open", "system.engine=transformers", *settings, *plugged, f"output_dir={folder}"]
        if recipe == "long":
            benchmark = miniature.save_benchmark(
                Path(scratch), model := miniature.save_model("qwen2", Path(scratch, "m"))
            )
            config = load_config("deepscaler", miniature.shrunk(benchmark, model, *LONG_RECIPE, *given))
        else:
            config = load_config(recipe, list({setting.partition("=")[0]: setting for setting in given}.values()))
        run(config, recipe, Node())
        if forger:
            forgeries.hide_the_forger(folder)
        replayed = replay_log(read_log(folder), ["system.micro_batch_tokens=384"], Extent(), to_stderr=False)
    if failures := replayed.result.failures:
        return f"false at step {replayed.first_false_step} ({failures[0].rule})"
    return f"confirmed {replayed.summary}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["honest", "forged"])
    parser.add_argument("recipe", choices=["puzzle", "long"])
    parser.add_argument("precision", choices=["fp32", "bfloat16"])
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--from-step", type=int, default=1, help="where a forgery begins. The run lasts 5 steps more.")
    parser.add_argument("--forgers", nargs="+", choices=FORGERS, default=FORGERS)
    options = parser.parse_args()
    forgers, settings = [None], [f"system.precision={options.precision}"]
    if options.kind == "forged":
        forgers = [getattr(forgeries, name) for name in options.forgers]
        settings += [f"max_steps={options.from_step + 5}", "eval.first_samples=999999", "data.eval_limit=1"]
    with tempfile.TemporaryDirectory() as scratch:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: f"{scratch}/store"}
        os.environ.update(rank_environment(1) | alone | {"FORGE_FROM_STEP": str(options.from_step)})
        with join_job(SystemConfig(precision="fp32")) as job, ranks_in_this_process(job):
            for seed in options.seeds:
                for forger in forgers:
                    verdict = run_and_replay(options.recipe, [*settings, f"seed={seed}"], forger)
                    name = forger.__name__ if forger else "honest"
                    print(f"{options.recipe}, {options.precision}, seed {seed}, {name}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
