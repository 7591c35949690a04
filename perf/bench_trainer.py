"""The trainer's speed on one device, beside that of the example trainer, which pads its batches.

Needs no network, no vLLM and no pretrained weights. The last line of stdout is JSON.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from reasoning_grpo.config import Config, changed, load_config
from reasoning_grpo.distributed.devices import compute_dtype, matmul_rate
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Candidate, Completion, Group, Problem, Verdict
from reasoning_grpo.runtime.launch.context import rank_context
from reasoning_grpo.runtime.launch.stages import start_learner
from reasoning_grpo.runtime.launch.torchrun import rank_environment
from reasoning_grpo.runtime.output.folder import RunFolder

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_1_5B, SMALL = (151936, 1536, 8960, 28, 12), (8192, 256, 1024, 2, 4)
ON_GPU = torch.cuda.is_available()
PADDED = {"system.trainer": "examples.plain_trainer:PlainTrainer"}


def ragged_groups(count: int, size: int, longest: int, vocabulary: int) -> list[Group]:
    """Samples of an eighth of `longest` up to `longest` tokens, prompt included, all with an advantage."""
    rng = random.Random(0)
    groups = []
    for draw in range(count):
        prompt = rng.choices(range(vocabulary), k=rng.randint(longest // 64, longest // 10))
        group = Group(draw, Problem(str(draw), "", ""), prompt, weights_version=0, chosen=list(range(size)))
        for number in range(size):
            ids = rng.choices(range(vocabulary), k=rng.randint(longest // 8, longest) - len(prompt))
            group.candidates.append(
                Candidate(Completion(ids, [-math.log(vocabulary)] * len(ids), True), "", Verdict.WRONG)
            )
            group.advantages.append((-1.0) ** number)
        groups.append(group)
    return groups


def useful_flops(folder: Path, groups: list[Group]) -> float:
    lengths = [(len(group.prompt_ids), [len(one.completion.token_ids) for one in group.candidates]) for group in groups]
    return sum(model_shape(folder).training_flops(*group) for group in lengths)


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])  # the first compiles and allocates


def measure(name: str, config: Config, folder: Path, groups: list[Group], repeats: int) -> dict[str, float]:
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: str(folder / f"{name}.store")}
    os.environ.update(place)
    with join_job(config.system) as job:
        if name == "padded":
            config = changed(config, PADDED)
        learner, norms = start_learner(rank_context(config, RunFolder(folder), folder, job), guard=None), []
        seconds = median_seconds(lambda: norms.append(learner.update(1, groups)["grad_norm"]), repeats)
        peak = (
            torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
    return {"seconds": seconds, "peak_gb": peak / 1e9, "grad_norm": norms[0]}


def prepare(shape: Any, folder: Path, config: Config) -> float:
    """Saves a random model. Returns the device's rate for matrix products."""
    with torch.device("cuda" if ON_GPU else "cpu") as device:
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    return matmul_rate(device, compute_dtype(config.system, on_cpu=not ON_GPU))


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that each peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as system.compile=true")
    parser.add_argument("--groups", type=int, default=8 if ON_GPU else 2)
    parser.add_argument("--group-size", type=int, default=8 if ON_GPU else 4)
    parser.add_argument("--longest", type=int, default=4096, help="tokens in the longest sample, 64 or more")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.groups, options.group_size, options.repeats, options.longest // 64) < 1:
        parser.error("counts must be positive, and --longest at least 64")
    try:
        config = load_config("gsm8k", ["division=open", "loss.kl_weight=0", *options.overrides])
    except BadInput as error:
        parser.error(str(error))

    sizes = dict(zip(SIZES, QWEN_1_5B if ON_GPU else SMALL, strict=True))
    shape = Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True)
    groups = ragged_groups(options.groups, options.group_size, options.longest, shape.vocab_size)
    tokens = sum(len(group.prompt_ids) + len(one.completion.token_ids) for group in groups for one in group.candidates)
    os.environ.update(rank_environment(1))
    result: dict[str, Any] = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "sample_tokens": tokens}
    with tempfile.TemporaryDirectory() as folder:
        rate = isolated(prepare, shape, Path(folder), config)
        flops = useful_flops(Path(folder), groups)
        print(f"{result['device']}: matrix products at {rate / 1e9:,.0f} GFLOP/s")
        for name in ("ours", "padded"):
            result[name] = row = isolated(measure, name, config, Path(folder), groups, options.repeats)
            row |= {"tokens_per_second": tokens / row["seconds"], "matmul_share": flops / row["seconds"] / rate}
            print(
                f"{name:7}{row['tokens_per_second']:9,.0f} tokens/s "
                f"{row['peak_gb']:6.2f} GB {row['matmul_share']:5.0%} of that rate"
            )
    print(
        json.dumps(result | {"matmul_flops": rate, "speedup": result["padded"]["seconds"] / result["ours"]["seconds"]})
    )


if __name__ == "__main__":
    main()
