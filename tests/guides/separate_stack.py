"""A separate program that runs the benchmark, and writes its records as docs/reference/records.md specifies.

    python separate_stack.py CONFIG MODEL DATA OUTPUT [RUNS]

With RUNS, it writes a submission. It imports nothing of reasoning_grpo. It serves the models of `puzzle` and `guess` on
one CPU rank, with `balanced` selection and the plain loss, and it is written to be read, not to be fast.
"""

import copy
import hashlib
import json
import math
import re
import secrets
import shutil
import statistics
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

MLPERF_NAMES = {
    "benchmark": "submission_benchmark",
    "division": "submission_division",
    "submission.org": "submission_org",
    "submission.platform": "submission_platform",
    "submission.status": "submission_status",
    "prompts_per_step": "num_prompts_per_step",
    "selection.group_size": "num_generations_per_prompt",
    "rollout.temperature": "generation_training_rollout_temperature",
    "optimizer.learning_rate": "opt_base_learning_rate",
    "optimizer.warmup_steps": "opt_learning_rate_warmup_steps",
    "optimizer.beta1": "opt_adamw_beta_1",
    "optimizer.beta2": "opt_adamw_beta_2",
    "optimizer.epsilon": "opt_adamw_epsilon",
    "optimizer.weight_decay": "opt_adamw_weight_decay",
    "optimizer.clip_norm": "opt_gradient_clip_norm",
    "eval.target": "target_accuracy",
    "eval.provisional": "target_provisional",
}
LAYOUT = (
    *("tensor_parallelism", "pipeline_parallelism", "context_parallelism", "expert_parallelism", "data_parallelism"),
    *("weight_shards", "generation_tensor_parallelism", "generation_expert_parallelism"),
)
PHASES = ("generation", "verification", "selection", "training", "weight_sync", "evaluation", "waiting")
PERCENTILES = {"length_median": 50, "length_p90": 90, "length_p99": 99, "length_max": 100}
TEXT_FIELDS = (
    *("system_name", "host_processor_model_name", "host_processor_vcpu_count", "host_processor_frequency"),
    *("host_processor_caches", "host_processor_interconnect", "host_memory_capacity", "host_memory_configuration"),
    *("host_storage_type", "host_storage_capacity", "host_networking", "host_networking_topology"),
    *("accelerator_host_interconnect", "accelerator_frequency", "accelerator_on-chip_memories"),
    *("accelerator_memory_configuration", "accelerator_memory_capacity", "accelerator_interconnect"),
    *("accelerator_interconnect_topology", "cooling", "hw_notes", "framework", "other_software_stack"),
    *("operating_system", "sw_notes"),
)
SOURCE = Path(__file__)


def derive(*parts):
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def files_sha256(paths):
    listing = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(paths))
    return hashlib.sha256(listing.encode()).hexdigest()


def problems_of_step(problems, seed, step, per_step):
    taken = []
    for place in range((step - 1) * per_step, step * per_step):
        epoch, index = divmod(place, len(problems))
        taken.append(sorted(problems, key=lambda problem: derive(seed, "order", epoch, problem["id"]))[index])
    return taken


def weight_version(config, step, segment):
    return max(0, step - 1 - config["rollout.max_lag"] + segment)


def sample_token(logits, seed, position, temperature):
    """Apply the sampling rule. The hash is MurmurHash3_x86_32, for every token id at once."""

    def rotated(word, bits):
        return (word << bits) | (word >> (32 - bits))

    state = np.zeros(len(logits), np.uint32)
    for value in (seed % 2**32, seed >> 32, position, np.arange(len(logits))):
        word = np.full(len(logits), value, np.uint32)
        state ^= rotated(word * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state, 13) * 5 + 0xE6546B64
    state ^= 16
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    uniform = ((state ^ (state >> 16)) + 0.5) / 2**32
    return int(np.argmax(logits / temperature - np.log(-np.log(1 - uniform))))


def reply_of_guess(text, answer):
    guesses = re.findall(r"\\boxed\{(\d{1,9})\}", text)
    if not guesses:
        return "That is no guess.\n"
    if int(guesses[-1]) == int(answer):
        return None
    return "Higher.\n" if int(guesses[-1]) < int(answer) else "Lower.\n"


def verdict_of(completion):
    """These models box only whole numbers, so this much of the grading contract will do."""
    if not completion.finished:
        return "cut_off"
    boxes = re.findall(r"\\boxed\{([^{}]*)\}", completion.turns[-1]["text"])
    return "correct" if boxes and boxes[-1] == completion.problem["answer"] else "wrong"


def select(rewards, size, bounds):
    wrong = [index for index, reward in enumerate(rewards) if not reward]
    right = [index for index, reward in enumerate(rewards) if reward]
    ranked = []
    for count in range(size + 1):
        subset = wrong[: size - count] + right[:count]
        if len(subset) == size and bounds[0] < count / size < bounds[1]:
            ranked.append((abs(count / size - sum(bounds) / 2), count in (0, size), subset))
    return sorted(min(ranked)[-1]) if ranked else []


def advantages_of(rewards):
    return [(reward - statistics.mean(rewards)) / max(statistics.stdev(rewards), 1e-6) for reward in rewards]


def verdict_counts(completions):
    verdicts = [completion.verdict for completion in completions]
    return {"cut_off": verdicts.count("cut_off"), "verifier_timeouts": 0, "verifier_faults": 0}


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def flattened(nested):
    values = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    return values


@dataclass
class Completion:
    problem: dict
    prompt: list
    seed: int
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    sampled: list = field(default_factory=list)  # for each id, whether the model wrote it
    turns: list = field(default_factory=list)  # without an environment, there is one
    finished: bool = False
    verdict: str = ""

    @property
    def length(self):
        return sum(self.sampled)

    @property
    def reward(self):
        return float(self.verdict == "correct")


class Run:
    def __init__(self, nested_config, model, data, folder):
        self.config, self.folder, self.model_folder = flattened(nested_config), folder, model
        config = self.config
        shutil.copytree(data, folder / "data")
        (folder / "config.yaml").write_text(yaml.safe_dump(nested_config))
        self.batch = config["prompts_per_step"] * config["selection.group_size"]
        self.segment_tokens = math.ceil(config["rollout.max_new_tokens"] / config["rollout.segments"])
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.versions = [copy.deepcopy(self.model)]  # the engine's weights
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            betas=(config["optimizer.beta1"], config["optimizer.beta2"]),
            eps=config["optimizer.epsilon"],
            weight_decay=config["optimizer.weight_decay"],
        )
        self.origin_ms = (time.time() - time.monotonic()) * 1000
        self.seconds = {}

    def log(self, key, value=None, time_ms=None, **metadata):
        """Write an event, and return its time."""
        kind = {"start": "INTERVAL_START", "stop": "INTERVAL_END"}.get(key.split("_")[-1], "POINT_IN_TIME")
        time_ms = time_ms or int(self.origin_ms + time.monotonic() * 1000)
        event = {"namespace": "", "time_ms": time_ms, "event_type": kind, "key": key, "value": value}
        with (self.folder / "result.txt").open("a") as file:
            file.write(f":::MLLOG {json.dumps(event | {'metadata': metadata})}\n")
        return time_ms

    def position(self, step):
        return {"step": step, "samples_count": step * self.batch}

    @contextmanager
    def phase(self, name):
        start = time.monotonic()
        yield
        self.seconds[f"{name}_seconds"] = time.monotonic() - start

    def describe(self, manifest):
        config = self.config
        for key, value in config.items():
            if key not in ("output_dir", "resume") and not key.startswith(("bench.", "evaluate.")):
                self.log(MLPERF_NAMES.get(key, key), value)
        description = {
            "run_format_version": 1,
            "rules_version": 5,
            "verifier_version": 5,
            "config_filename": "config.yaml",
            "global_batch_size": self.batch,
            "max_sequence_length": config["data.max_prompt_tokens"] + config["rollout.max_new_tokens"],
            "opt_name": "adamw",
            "opt_learning_rate_decay_schedule": "constant",
            "master_weight_precision": "fp32",
            "model_sha256": files_sha256(self.model_folder.iterdir()),
            "source_sha256": files_sha256([SOURCE]),
            "dropped_rows": manifest["dropped"],
            "generation_backend": "separate",
            "follows_sampling_rule": True,
            "device": "cpu",
            "devices": 1,
            "lowest_numerical_precision_in_linear": "fp32",
            "lowest_numerical_precision_in_attn": "fp32",
            "lowest_numerical_precision_in_comm": "fp32",
            "micro_batch_size": config["system.micro_batch_tokens"] or 384,
        }
        for key, value in (description | dict.fromkeys(LAYOUT, 1)).items():
            self.log(key, value)

    def train_to_target(self, seed_draw=None):
        config, data = self.config, self.folder / "data"
        manifest = json.loads((data / "manifest.json").read_text())
        train, held_out = (
            [json.loads(line) for line in (data / f"{split}.jsonl").read_text().splitlines()]
            for split in ("train", "eval")
        )
        self.log("cache_clear", False)
        self.log("init_start")
        self.describe(manifest)
        if seed_draw:
            self.log("seed_draw", **seed_draw)
        if config["eval.target"] is None:
            self.evaluate("initial_accuracy", 0, held_out)
        self.log("init_stop")
        self.log("run_start")
        started = time.monotonic()
        for split in ("train", "eval"):
            self.log(f"{split}_samples", manifest[split]["problems"])
            self.log(f"{split}_data_sha256", manifest[split]["sha256"])

        starts_block, reached = True, False
        for step in range(1, config["max_steps"] + 1):
            step_started = time.monotonic()
            self.seconds = {f"{phase}_seconds": 0.0 for phase in PHASES}
            if starts_block:
                self.log("block_start", **self.position(step - 1))
            metrics = self.train_step(step, problems_of_step(train, config["seed"], step, config["prompts_per_step"]))
            updated_ms = self.log("weights_update", **self.position(step))
            with self.phase("weight_sync"):
                self.versions.append(copy.deepcopy(self.model))
            if starts_block := self.is_evaluated(step):
                self.log("block_stop", **self.position(step))
                self.log("eval_start", **self.position(step))
                with self.phase("evaluation"):
                    metrics |= self.evaluate("eval_accuracy", step, held_out)
                self.log("eval_stop", **self.position(step))
                reached = config["eval.target"] is not None and metrics["eval_accuracy"] >= config["eval.target"]
            metrics |= self.seconds | {"step_seconds": time.monotonic() - step_started}
            metrics |= speed_metrics(metrics)
            row = metrics | self.position(step) | {"elapsed_seconds": time.monotonic() - started}
            write_rows(self.folder / "metrics.jsonl", [row])
            self.log("tracked_stats", metrics, **self.position(step))
            if reached:
                break

        self.log("gradient_accumulation_steps", 1)
        if reached or config["eval.target"] is None:
            status = "success" if reached else "completed"
            self.log("run_stop", time_ms=updated_ms, status=status, **self.position(step))
        else:
            self.log("run_stop", status="aborted", **self.position(step))

    def is_evaluated(self, step):
        config = self.config
        lowest = max((step - 1) * self.batch + 1, config["eval.first_samples"])
        is_due = any(count % config["eval.every_samples"] == 0 for count in range(lowest, step * self.batch + 1))
        return is_due or step == config["max_steps"]

    def train_step(self, step, problems):
        config = self.config
        with self.phase("generation"):
            groups = self.begin(problems, step, config["selection.candidates"])
            completions = [completion for group in groups for completion in group]
            for segment in range(config["rollout.segments"]):
                end = min((segment + 1) * self.segment_tokens, config["rollout.max_new_tokens"])
                self.generate(completions, self.versions[weight_version(config, step, segment)], segment, end)
        with self.phase("verification"):
            for completion in completions:
                completion.verdict = verdict_of(completion)
        with self.phase("selection"):
            rows = [self.group_row(step, number, group) for number, group in enumerate(groups)]
        write_rows(self.folder / f"rollouts/step_{step:06}.jsonl", rows)
        self.write_tokens("rollout_tokens", step, completions, with_versions=config["rollout.segments"] > 1)

        samples = [
            (group[index], advantage)
            for group, row in zip(groups, rows, strict=True)
            for index, advantage in zip(row["chosen"], row["advantages"], strict=True)
        ]
        with self.phase("training"):
            metrics = self.update(step, samples)
        return metrics | self.counts(completions, rows)

    def begin(self, problems, step, count):
        """Return so many empty completions for each problem."""
        groups = []
        for number, problem in enumerate(problems):
            prompt = self.tokenizer.encode(self.config["prompt.template"].replace("{question}", problem["question"]))
            seeds = [derive(self.config["seed"], step, number, candidate) for candidate in range(count)]
            groups.append([Completion(problem, prompt.ids, seed) for seed in seeds])
        return groups

    @torch.no_grad()
    def generate(self, completions, model, segment, end):
        """Extend each completion until it ends, or has `end` tokens."""
        temperature = self.config["rollout.temperature"]
        while active := [one for one in completions if not one.finished and len(one.ids) < end]:
            for completion, logits in zip(active, model(padded(active)).logits, strict=True):
                seed = derive(completion.seed, "segment", segment) if segment else completion.seed
                if completion.turns:
                    seed = derive(seed, "turn", len(completion.turns))
                position = len(completion.prompt) + len(completion.ids) - 1
                token = sample_token(logits[position].double().numpy(), seed, position, temperature)
                completion.ids.append(token)
                completion.sampled.append(True)
                completion.logprobs.append(torch.log_softmax(logits[position] / temperature, -1)[token].item())
                has_stopped = token == model.config.eos_token_id
                if has_stopped or len(completion.ids) == self.config["rollout.max_new_tokens"]:
                    self.end_turn(completion, has_stopped)

    def end_turn(self, completion, has_stopped):
        config = self.config
        tokens = completion.length - sum(turn["tokens"] for turn in completion.turns)
        text = self.tokenizer.decode(completion.ids[-tokens:], skip_special_tokens=True)
        turn = {"tokens": tokens, "text": text, "calls": [], "replies": [], "reply_tokens": 0, "errors": 0}
        completion.turns.append(turn)
        may_go_on = config["environment.name"] and len(completion.turns) < config["environment.max_turns"]
        if has_stopped and may_go_on and (reply := reply_of_guess(text, completion.problem["answer"])):
            ids = self.tokenizer.encode(reply).ids[: config["rollout.max_new_tokens"] - len(completion.ids)]
            turn |= {"replies": [reply], "reply_tokens": len(ids)}
            completion.ids += ids
            completion.sampled += [False] * len(ids)
            completion.logprobs += [0.0] * len(ids)
        else:
            completion.finished = has_stopped

    def group_row(self, step, number, group):
        size, (low, high) = self.config["selection.group_size"], self.config["selection.bounds"]
        rewards = [completion.reward for completion in group]
        chosen = select(rewards, size, (low, high))
        row = group[0].problem | {
            "draw": number,
            "weights_version": weight_version(self.config, step, 0),
            "completions": [completion.turns[-1]["text"] for completion in group],
            "lengths": [completion.length for completion in group],
            "verdicts": [completion.verdict for completion in group],
            "rewards": rewards,
            "chosen": chosen,
            "advantages": advantages_of([rewards[index] for index in chosen]),
            "rescued": bool(chosen) and not low < statistics.mean(rewards[:size]) < high,
        }
        if self.config["environment.name"]:
            row["turns"] = [completion.turns for completion in group]
        return row

    def update(self, step, samples):
        """Take one AdamW step. With one update per step the ratio is 1, so nothing is clipped."""
        config = self.config
        rate = config["optimizer.learning_rate"] * min(1, step / max(config["optimizer.warmup_steps"], 1))
        tokens = sum(completion.length for completion, _ in samples)
        metrics = {
            "learning_rate": rate,
            "loss_tokens": tokens,
            "trained_tokens": tokens,
            "skipped_samples": 0,  # the bounds leave no advantage of 0
            "training_flops": 6 * self.model.num_parameters() * tokens,
            "micro_batches": 1,
        }
        metrics |= dict.fromkeys(("loss", "grad_norm", "logprob_gap", "sampling_kl", "clip_fraction"), 0.0)
        if not samples:
            return metrics

        logits = self.model(padded([completion for completion, _ in samples])).logits / config["rollout.temperature"]
        loss = torch.tensor(0.0)
        for (completion, advantage), row in zip(samples, logits.log_softmax(-1), strict=True):
            positions = torch.arange(len(completion.ids)) + len(completion.prompt) - 1
            logprobs = row[positions, completion.ids][completion.sampled]
            gap = logprobs.detach() - torch.tensor(completion.logprobs)[completion.sampled]
            weight = gap.exp().clamp(max=config["loss.importance_cap"])
            loss -= (weight * torch.exp(logprobs - logprobs.detach()) * advantage).sum() / tokens
            metrics["logprob_gap"] += gap.abs().sum().item() / tokens
            metrics["sampling_kl"] += (gap.exp() - gap - 1).sum().item() / tokens
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), config["optimizer.clip_norm"])
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics | {"loss": loss.item(), "grad_norm": norm.item()}

    def counts(self, completions, rows):
        count, lengths = len(completions), sorted(completion.length for completion in completions)
        kept = sum(bool(row["chosen"]) for row in rows)
        metrics = verdict_counts(completions) | {
            "candidates": count,
            "reward": sum(completion.reward for completion in completions) / count,
            "completion_length": sum(lengths) / count,
            "groups_kept": kept,
            "groups_dropped": len(rows) - kept,
            "groups_rescued": sum(row["rescued"] for row in rows),
            "generated_tokens": sum(lengths),
            "entropy": -sum(sum(completion.logprobs) for completion in completions) / sum(lengths),
            "slot_use": sum(lengths) / (count * lengths[-1]),
        }
        for name, percent in PERCENTILES.items():
            metrics[name] = lengths[math.ceil(count * percent / 100) - 1]
        if self.config["environment.name"]:
            turns = [turn for completion in completions for turn in completion.turns]
            replied = sum(turn["reply_tokens"] for turn in turns)
            metrics |= {"turns": len(turns) / count, "reply_tokens": replied / count, "environment_errors": 0}
        return metrics

    def evaluate(self, key, step, problems):
        groups = self.begin(problems, -step, self.config["eval.samples"])
        completions = [completion for group in groups for completion in group]
        self.generate(completions, self.versions[step], 0, self.config["rollout.max_new_tokens"])
        rows = []
        for completion in completions:
            completion.verdict = verdict = verdict_of(completion)
            row = {"weights_version": step, "completion": completion.turns[-1]["text"], "verdict": verdict}
            if self.config["environment.name"]:
                row["turns"] = completion.turns
            rows.append(completion.problem | row | {"correct": verdict == "correct"})
        write_rows(self.folder / f"evals/step_{step:06}.jsonl", rows)
        self.write_tokens("eval_tokens", step, completions, with_versions=False)

        accuracy, counts = sum(row["correct"] for row in rows) / len(rows), verdict_counts(completions)
        self.log(key, accuracy, **self.position(step), **counts)
        return {"eval_accuracy": accuracy} | {f"eval_{name}": count for name, count in counts.items()}

    def write_tokens(self, folder, step, completions, with_versions):
        tensors = {
            "lengths": np.array([len(completion.ids) for completion in completions], np.uint32),
            "token_ids": np.array([token for completion in completions for token in completion.ids], np.uint32),
            "logprobs": np.array([value for completion in completions for value in completion.logprobs], np.float32),
        }
        if with_versions:
            segments = [place // self.segment_tokens for one in completions for place in range(len(one.ids))]
            tensors["versions"] = np.array([weight_version(self.config, step, one) for one in segments], np.uint32)
        (self.folder / folder).mkdir(exist_ok=True)
        metadata = {"format_version": "2" if with_versions else "1"}
        save_file(tensors, self.folder / folder / f"step_{step:06}.safetensors", metadata)

    def keep_passing_weights(self):
        folder = self.folder / "passing_weights"
        self.model.save_pretrained(folder)
        shutil.copy(self.model_folder / "tokenizer.json", folder)
        self.log("passing_weights_sha256", files_sha256(folder.iterdir()))


def padded(completions):
    """Pad on the right, where a causal model does not look."""
    rows = [torch.tensor(completion.prompt + completion.ids) for completion in completions]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def speed_metrics(metrics):
    """A real stack measures `matmul_tflops` and `peak_memory_gib`."""
    step_time = metrics["step_seconds"] - metrics["evaluation_seconds"]
    generation, training, matmul_tflops = metrics["generation_seconds"], metrics["training_seconds"], 0.1
    return {
        "matmul_tflops": matmul_tflops,
        "peak_memory_gib": 0.5,
        "compilations": 0,
        "engine_seconds": generation,
        "straggler_seconds": 0.0,
        "tokens_per_second_per_device": metrics["generated_tokens"] / step_time,
        "generation_tokens_per_second_per_device": metrics["generated_tokens"] / generation,
        "training_tokens_per_second_per_device": metrics["trained_tokens"] / training,
        "training_mfu": metrics["training_flops"] / (training * matmul_tflops * 1e12),
        "engine_idle": max(0, 1 - generation / step_time),
        "trainer_idle": max(0, 1 - training / step_time),
    }


def submit(config, model, data, root, runs):
    org, system = config["submission"]["org"], config["submission"]["platform"]
    nonce = f"{secrets.token_hex(16)}-{derive(repr(org), repr(system)):016x}"
    results = root / "results" / system / config["benchmark"]
    for number in range(runs):
        seed = derive("submission", nonce, runs, runs, number) % 2**31
        run = Run(config | {"seed": seed}, model, data, results / f"run_{number}")
        run.train_to_target({"value": nonce, "runs": runs, "scored": runs, "run": number})
        run.keep_passing_weights()
        shutil.copy(run.folder / "result.txt", results / f"result_{number}.txt")

    source = root / "benchmarks" / config["benchmark"] / "implementations" / system / "src"
    source.mkdir(parents=True)
    shutil.copy(SOURCE, source)
    description = dict.fromkeys(TEXT_FIELDS, "N/A") | {
        "submitter": org,
        "division": config["division"],
        "status": "Available on-premise",
        "number_of_nodes": "1",
        "accelerators_per_node": "0",
        "accelerator_model_name": "N/A",
        "host_processors_per_node": "1",
        "host_processor_core_count": "2",
    }
    (root / "systems").mkdir()
    (root / "systems" / f"{system}.json").write_text(json.dumps(description))


def main(config_file, model, data, output, runs=None):
    config = yaml.safe_load(Path(config_file).read_text())
    if runs:
        submit(config, Path(model), Path(data), Path(output), int(runs))
    else:
        Run(config, Path(model), Path(data), Path(output)).train_to_target()


if __name__ == "__main__":
    main(*sys.argv[1:])
