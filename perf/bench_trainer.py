"""The trainer's speed on one device, beside a plain padded Transformers step.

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

from reasoning_grpo.config import Config, load_config
from reasoning_grpo.distributed.devices import matmul_rate
from reasoning_grpo.distributed.job import STORE_VARIABLE, Job, join_job
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Candidate, Completion, Group, Problem, Verdict
from reasoning_grpo.training.batching import step_samples
from reasoning_grpo.training.trainer import Trainer

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_1_5B, SMALL = (151936, 1536, 8960, 28, 12), (8192, 256, 1024, 2, 4)
ON_GPU = torch.cuda.is_available()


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


def our_step(config: Config, folder: Path, job: Job, groups: list[Group]) -> Callable[[], object]:
    trainer = Trainer(config, folder, job)
    return lambda: trainer.update(1, groups)


def padded_step(config: Config, folder: Path, job: Job, groups: list[Group]) -> Callable[[], object]:
    """Two samples at a time, padded on the right, where causal attention needs no mask."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(job.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.learning_rate, weight_decay=0, fused=True)
    step = step_samples(groups, skip_zero_advantage=False)
    samples = [sample for group in step.by_group for sample in group]

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(job.device)

    def update() -> None:
        for start in range(0, len(samples), 2):
            rows = samples[start : start + 2]
            ids = padded([one.prompt_ids + one.completion.token_ids for one in rows])
            weights = padded(
                [[0.0] * len(one.prompt_ids) + [one.advantage] * len(one.completion.token_ids) for one in rows]
            )
            with torch.autocast(job.device.type, torch.bfloat16, enabled=job.dtype == torch.bfloat16):
                logits = model(input_ids=ids[:, :-1], use_cache=False).logits
            logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(2, ids[:, 1:, None])[..., 0]
            (-(weights[:, 1:] * (logprobs - logprobs.detach()).exp()).sum() / step.loss_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    return update


def measure(name: str, config: Config, folder: Path, groups: list[Group], repeats: int) -> dict[str, float]:
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: str(folder / f"{name}.store")}
    os.environ.update(place)
    with join_job(config.system) as job:
        if name == "matmul":
            return {"flops": matmul_rate(job.device, job.dtype)}
        seconds = median_seconds({"ours": our_step, "padded": padded_step}[name](config, folder, job, groups), repeats)
        peak = (
            torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
    return {"seconds": seconds, "peak_gb": peak / 1e9}


def save_random_model(shape: Any, folder: Path) -> None:
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)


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
        # No engine made these log-probs, so the guard must stand aside.
        config = load_config("gsm8k", ["division=open", "rollout.max_logprob_gap=1e9", *options.overrides])
    except BadInput as error:
        parser.error(str(error))

    sizes = dict(zip(SIZES, QWEN_1_5B if ON_GPU else SMALL, strict=True))
    shape = Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True)
    groups = ragged_groups(options.groups, options.group_size, options.longest, shape.vocab_size)
    tokens = sum(len(group.prompt_ids) + len(one.completion.token_ids) for group in groups for one in group.candidates)
    os.environ.update(rank_environment(1))
    result: dict[str, Any] = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "sample_tokens": tokens}
    with tempfile.TemporaryDirectory() as folder:
        isolated(save_random_model, shape, Path(folder))
        flops = useful_flops(Path(folder), groups)
        rate = isolated(measure, "matmul", config, Path(folder), [], 0)["flops"]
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
