"""Measure the FSDP trainer's speed on one device, beside that of the example trainer, which pads its batches.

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
from reasoning_grpo.launch.stages import rank_context, start_learner
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.records import Completion, Group, Sample, samples_of
from reasoning_grpo.tools.display import table_text

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_1_5B, SMALL = (151936, 1536, 8960, 28, 12), (8192, 256, 1024, 2, 4)
ON_GPU = torch.cuda.is_available()
PADDED = {"system.trainer": "examples.plain_trainer:PlainTrainer"}


def ragged_groups(count: int, size: int, longest: int, vocabulary: int) -> list[Group]:
    """Return samples of `longest` / 8 to `longest` tokens, prompt included. None has an advantage of 0."""
    rng = random.Random(0)
    groups = []
    for _ in range(count):
        prompt, samples = rng.choices(range(vocabulary), k=rng.randint(longest // 64, longest // 10)), []
        for number in range(size):
            ids = rng.choices(range(vocabulary), k=rng.randint(longest // 8, longest) - len(prompt))
            completion = Completion(ids, [-math.log(vocabulary)] * len(ids), finished=True)
            samples.append(Sample(prompt, completion, advantage=(-1.0) ** number, in_loss=True))
        groups.append(Group(samples, selected=list(samples)))
    return groups


def useful_flops(folder: Path, groups: list[Group]) -> float:
    shape, flops = model_shape(folder), 0.0
    for group in groups:
        lengths = [len(sample.completion.token_ids) for sample in group.samples]
        flops += shape.training_flops(len(group.samples[0].prompt_ids), lengths)
    return flops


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
    """Save a random model, and return the device's matmul rate in FLOP/s."""
    with torch.device("cuda" if ON_GPU else "cpu") as device:
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    return matmul_rate(device, compute_dtype(config.system, on_cpu=not ON_GPU))


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, so that its peak memory is measured alone."""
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
    tokens = sum(len(sample.prompt_ids) + len(sample.completion.token_ids) for sample in samples_of(groups))
    os.environ.update(rank_environment(1))
    result: dict[str, Any] = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "sample_tokens": tokens}
    with tempfile.TemporaryDirectory() as folder:
        rate = isolated(prepare, shape, Path(folder), config)
        flops = useful_flops(Path(folder), groups)
        print(f"{result['device']}: matmul at {rate / 1e9:,.0f} GFLOP/s")
        table = []
        for name in ("ours", "padded"):
            result[name] = row = isolated(measure, name, config, Path(folder), groups, options.repeats)
            row |= {"tokens_per_second": tokens / row["seconds"], "matmul_share": flops / row["seconds"] / rate}
            table.append(
                [name, f"{row['tokens_per_second']:,.0f}", f"{row['peak_gb']:.2f}", f"{row['matmul_share']:.0%}"]
            )
    print(table_text(table, ["trainer", "tokens/s", "peak memory (GB)", "MFU"], right_aligned=(1, 2, 3)))
    speedup = result["padded"]["seconds"] / result["ours"]["seconds"]
    print(json.dumps(result | {"matmul_flops": rate, "speedup": speedup}))


if __name__ == "__main__":
    main()
