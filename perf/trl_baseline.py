"""Run a benchmark on TRL's GRPOTrainer, for bench_trl.py. Usage: trl_baseline.py MICRO_BATCH BENCHMARK key=value ...

It has our model, prompts in our order, stop ids, verifier, loss, optimizer and evaluation. TRL has
no candidate selection, so it trains on all `selection.candidates` samples of each problem.
"""

import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from reasoning_grpo.config import Config, load_config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.launch.inputs import ready_data
from reasoning_grpo.models.folders import fetch_model
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.output.rows import MetricsRow, append_rows
from reasoning_grpo.records import Problem, Verdict
from reasoning_grpo.verifier.grading import Verifier

EVALUATION_BATCH = 64


def trl_arguments(config: Config, micro_batch: int, **further: Any) -> GRPOConfig:
    adamw, on_gpu = config.optimizer, torch.cuda.is_available()
    return GRPOConfig(
        output_dir=config.output_dir,
        seed=config.seed,
        max_steps=config.max_steps,
        shuffle_dataset=False,
        num_generations=config.selection.candidates,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.prompts_per_step * config.selection.candidates // micro_batch,
        max_completion_length=config.rollout.max_new_tokens,
        temperature=config.rollout.temperature,
        loss_type="dapo",
        epsilon=config.loss.clip_low,
        epsilon_high=config.loss.clip_high,
        beta=config.loss.kl_weight,
        optim="adamw_torch_fused",
        learning_rate=adamw.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=adamw.weight_decay,
        max_grad_norm=adamw.clip_norm,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **further,
    )


class Baseline(TrainerCallback):
    def __init__(self, config: Config, verifier: Verifier) -> None:
        self.config, self.verifier = config, verifier
        folder = fetch_model(config.model)
        self.data, self.tokens = ready_data(config, folder), Tokens(folder, config)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model.generation_config.eos_token_id = self.tokens.stop_ids
        self.sampled: dict[str, float] = {}
        self.started = self.step_started = 0.0

    def train(self, micro_batch: int) -> None:
        config = self.config
        order = ProblemOrder(self.data.load("train"), config.seed or 0, config.prompts_per_step)
        drawn = [problem for step in range(1, config.max_steps + 1) for problem in order.problems(step)]
        rows = Dataset.from_list([{"prompt": self.prompt(problem), "answer": problem.answer} for problem in drawn])
        arguments = trl_arguments(config, micro_batch)
        trainer = GRPOTrainer(
            self.model, self.reward, arguments, rows, processing_class=self.tokenizer, callbacks=[self]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    def prompt(self, problem: Problem) -> str:
        return self.config.prompt.template.replace("{question}", problem.question)

    def rewards(self, answers: list[str], completions: list[list[int]]) -> list[float]:
        stops = set(self.tokens.stop_ids)
        texts = [self.tokens.decode(ids) if stops & set(ids) else "" for ids in completions]  # truncated is wrong
        verdicts = self.verifier.grade(list(zip(answers, texts, strict=True)), self.config.verifier.extract)
        return [float(verdict is Verdict.CORRECT) for verdict in verdicts]

    def reward(self, completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        rewards = self.rewards(answer, completion_ids)
        self.sampled = {"reward": fmean(rewards), "completion_length": fmean(map(len, completion_ids))}
        return rewards

    @torch.inference_mode()
    def accuracy(self) -> float:
        problems = sorted(self.data.load("eval"), key=lambda problem: len(self.tokens.prompt_ids(problem.question)))
        completions = []
        for start in range(0, len(problems), EVALUATION_BATCH):
            prompts = list(map(self.prompt, problems[start : start + EVALUATION_BATCH]))
            batch = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
            length = self.config.rollout.max_new_tokens
            output = self.model.generate(**batch, do_sample=False, use_cache=True, max_new_tokens=length)
            completions += output[:, batch.input_ids.shape[1] :].tolist()
        return fmean(self.rewards([problem.answer for problem in problems], completions))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = self.step_started = time.perf_counter()

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        row, trained = {"step": state.global_step, **self.sampled}, time.perf_counter()
        if self.config.evaluation_scheduled(state.global_step):
            row["eval_accuracy"] = self.accuracy()
            control.should_training_stop |= row["eval_accuracy"] >= self.config.eval.target
        now = time.perf_counter()
        row |= {
            "step_seconds": now - self.step_started,
            "evaluation_seconds": now - trained,
            "elapsed_seconds": now - self.started,
        }
        self.step_started = now
        append_rows(Path(arguments.output_dir) / "metrics.jsonl", [MetricsRow.model_validate(row)])
        print("TRL", *(f"{name} {value:.3g}" for name, value in row.items()), sep="  ", flush=True)


if __name__ == "__main__":
    with Verifier() as shared_verifier:
        Baseline(load_config(sys.argv[2], sys.argv[3:]), shared_verifier).train(int(sys.argv[1]))
