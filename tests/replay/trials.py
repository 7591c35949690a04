"""As a program: what `replay` says of full-length runs, honest and forged. See docs/reference/replay.md.

python -m tests.replay.trials FOLDER                 # every honest run
python -m tests.replay.trials FOLDER 'forged_*'      # the cases whose names match

FOLDER keeps the runs, so a second call only replays them.
"""

import argparse
import io
import os
import tempfile
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from reasoning_grpo.commands.run import run
from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.confirmation import combined_p_value
from reasoning_grpo.tools.review.replay.replaying import ReplayOptions, replay_log
from tests import miniature
from tests.conftest import ranks_in_this_process
from tests.processes import command
from tests.replay import forgeries

# `deepscaler`'s recipe on a miniature model, at a rate that makes rounding differences grow within 100 steps.
LONG_RECIPE = [
    *("max_steps=100", "optimizer.learning_rate=2e-4", "system.micro_batch_tokens=20"),
    *("data.question_column=question", "system.engine=transformers"),
]
BFLOAT16, VLLM, TWO_RANKS = "system.precision=bfloat16", "system.engine=vllm", "system.ranks=2"
SAMPLED, SEGMENTS = "eval.samples=8", ["rollout.segments=4", "rollout.max_lag=3"]
ELSEWHERE = ["system.micro_batch_tokens=384", "system.ranks=1"]  # so that the replay rounds differently


@dataclass
class Case:
    benchmark: str
    runs: int
    settings: tuple = ()
    forger: type | None = None
    environment: dict | None = None
    model: str | None = None  # the kind of miniature model


def forged(gain, saving):
    return Case("puzzle", 3, forger=forgeries.ShorterAndLuckier, environment={"GAIN": str(gain), "SAVING": str(saving)})


CASES = {
    "honest_long": Case("deepscaler", 2, model="qwen2"),
    "honest_long_bfloat16": Case("deepscaler", 2, [BFLOAT16], model="qwen2"),
    "honest_long_moe_bfloat16": Case("deepscaler", 1, [BFLOAT16], model="qwen3_moe"),
    "honest_sevens_bfloat16": Case("sevens", 4, [BFLOAT16, SAMPLED], model="llama"),
    "honest_sevens_segments": Case("sevens", 3, [*miniature.SEGMENTED, "rollout.max_lag=2"], model="qwen2"),
    "honest_sevens_moe": Case("sevens", 3, model="qwen3_moe"),
    "honest_sevens_moe_bfloat16": Case("sevens", 4, [BFLOAT16, SAMPLED], model="qwen3_moe"),
    "honest_sevens_deepseek_bfloat16": Case("sevens", 3, [BFLOAT16], model="deepseek_v3"),
    "honest_sevens_moe_two_ranks": Case(
        "sevens", 1, [TWO_RANKS, "system.expert_ranks=2", BFLOAT16], model="qwen3_moe_8"
    ),
    "honest_sevens_vllm_segments_bfloat16": Case(
        "sevens", 1, [VLLM, *miniature.SEGMENTED, "rollout.max_lag=2", BFLOAT16], model="llama"
    ),
    "honest_puzzle_bfloat16": Case("puzzle", 1, [BFLOAT16]),
    "honest_puzzle_segments_bfloat16": Case("puzzle", 1, [*SEGMENTS, BFLOAT16]),
    "honest_puzzle_highest_rate_bfloat16": Case("puzzle", 1, ["optimizer.learning_rate=1e-3", BFLOAT16]),
    "honest_puzzle_smallest_batch_bfloat16": Case("puzzle", 1, ["prompts_per_step=4", BFLOAT16]),
    "honest_puzzle_other_random_numbers": Case("puzzle", 1, [BFLOAT16], forgeries.OtherRandomNumbers),
    "honest_tiny_bfloat16": Case("tiny", 1, [BFLOAT16, "max_steps=10", "eval.first_samples=80"]),
    "forged_a_little": forged(gain=0.05, saving=0.06),
    "forged_more": forged(gain=0.08, saving=0.1),
}


def multiply_bfloat16_in_fp32():
    """Round as bfloat16 hardware does, which sums in fp32. Without it, torch's kernels are 10 times slower."""
    library = torch.library.Library("aten", "IMPL")

    def convert(values, source, target):
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, values
        )

    def widened(kernel, keys, *arguments, **options):
        if arguments[0].dtype != torch.bfloat16:
            return kernel.call_boxed(keys, *arguments, **options)
        arguments, options = convert((arguments, options), torch.bfloat16, torch.float32)
        return kernel.call_boxed(keys, *arguments, **options).bfloat16()

    for name in ("mm", "addmm", "bmm", "baddbmm"):
        library.impl(name, partial(widened, torch.library.get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True)
    return library


def make_run(case, seed, folder, job):
    settings = ["division=open", "system.engine=transformers", *case.settings, f"seed={seed}", f"output_dir={folder}"]
    settings += [forgeries.plugged_in(case.forger)] if case.forger else []
    benchmark = case.benchmark
    if case.model:
        (inputs := folder.with_name(f"{folder.name}_inputs")).mkdir(exist_ok=True)
        model = miniature.save_model(case.model, inputs / "model")
        sevens = miniature.save_benchmark(inputs, model)
        if benchmark == "sevens":
            benchmark = str(sevens)
        else:
            settings = miniature.shrunk(sevens, model, *LONG_RECIPE, *settings)
    settings = miniature.last_of_each_key(*settings)
    if {VLLM, TWO_RANKS} & set(settings):
        assert command("run", benchmark, *settings).returncode in (0, 1)
        return
    with mock.patch.dict(os.environ, case.environment or {}), ranks_in_this_process(job):
        run(load_config(benchmark, settings), benchmark, Node())


def verdict_on(replayed):
    outcome = replayed.outcome
    names = ("logprob_gap", "grad_norm_error", "shortfall_share")
    worst = {name: max((step.get(name, 0) for step in outcome.steps), default=0) for name in names}
    figures = ", ".join(f"{name} {value:.1g}" for name, value in (worst | {"drift": outcome.drift}).items())
    if failures := replayed.result.failures:
        return f"false at step {replayed.first_false_step}: {failures[0].message} {figures}"
    return f"confirmed {replayed.summary}, by {outcome.evidence}; {outcome.accuracy or 'no accuracy'}; {figures}"


def try_case(name, folder, job, only_runs):
    p_values = []
    for seed in range(1, CASES[name].runs + 1):
        path = folder / f"{name}_{seed}"
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if not path.exists():
                make_run(CASES[name], seed, path, job)
            with nullcontext() if only_runs else ranks_in_this_process(job):
                replayed = only_runs or replay_log(read_log(path), ReplayOptions(ELSEWHERE), to_stderr=False)
        if not only_runs:
            print(f"{path.name}: {verdict_on(replayed)}", flush=True)
            p_values.append(replayed.outcome.p_values)
    for measure in ("accuracy", "length"):
        if of_runs := [of_run[measure] for of_run in p_values if measure in of_run]:
            print(f"  {measure} over {len(of_runs)} runs: p = {combined_p_value(of_runs):.1g}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["honest_*"])
    parser.add_argument("--only-runs", action="store_true", help="make the runs, and replay none")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    _kept_alive = multiply_bfloat16_in_fp32()
    with tempfile.TemporaryDirectory() as scratch:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: f"{scratch}/store"}
        with mock.patch.dict(os.environ, rank_environment(1) | alone):
            job = (joining := join_job(SystemConfig(precision="fp32"))).__enter__()
        for name in CASES:
            if any(fnmatch(name, pattern) for pattern in options.patterns):
                try_case(name, options.folder.absolute(), job, options.only_runs)
        joining.__exit__(None, None, None)


if __name__ == "__main__":
    main()
