"""Run `bench`'s work on TRL's GRPOTrainer, for bench_trl.py. Usage: trl_fixed_work.py MICRO_BATCH key=value ...

Each completion has the prompt, the length and the reward that `bench` gives it under the same keys. TRL generates in
its own way, and is only made to sample its end token at that length and never before.
"""

import functools
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOTrainer
from trl_baseline import trl_arguments

from reasoning_grpo.config import Config, load_config
from reasoning_grpo.records import Completion, Sample, SampleId
from reasoning_grpo.runtime.output.rows import MetricsRow, append_rows
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

END = 0


class FixedWork(TrainerCallback):
    def __init__(self, config: Config) -> None:
        self.config, folder = config, Path(config.model.name)
        self.environment = FixedEnvironment(config, folder)
        self.order = synthetic_order(config)
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        self.model.generate = functools.partial(self.model.generate, logits_processor=[self.end_on_time])
        self.samples: list[Sample] = []  # of this step
        self.lengths, self.generated, self.step_started = torch.empty(0), 0, 0.0

    def train(self, micro_batch: int) -> None:
        config = self.config
        words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(self.model.config.vocab_size)}, f"t{END}"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        end = AddedToken(f"t{END}", single_word=True, special=True)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, pad_token=end, padding_side="left")
        drawn = [problem for step in range(1, config.max_steps + 1) for problem in self.order.problems(step)]
        rows = Dataset.from_list(
            [{"prompt": " ".join(f"t{n}" for n in self.environment.prompt_ids(problem))} for problem in drawn]
        )
        arguments = trl_arguments(config, micro_batch)
        trainer = GRPOTrainer(self.model, self.reward, arguments, rows, processing_class=tokenizer, callbacks=[self])
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    def end_on_time(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        length = ids.shape[1] + 1 - min(self.config.bench.prompt_tokens, self.config.data.max_prompt_tokens)
        logits[:, END] = torch.where(self.lengths == length, 1e4, -torch.inf)
        return logits

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.generated = sum(map(len, completion_ids))
        self.environment.compute_rewards(self.samples)
        return [sample.reward for sample in self.samples]

    def on_step_begin(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        config, step = self.config, state.global_step + 1
        self.samples = [
            Sample([], Completion([], [], finished=False), id=SampleId(step, group, candidate), problem=problem)
            for group, problem in enumerate(self.order.problems(step))
            for candidate in range(config.selection.candidates)
        ]
        self.lengths = torch.tensor(list(map(self.environment.max_new_tokens, self.samples)), device=self.model.device)
        self.step_started = time.perf_counter()

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        row = {
            "step": state.global_step,
            "step_seconds": time.perf_counter() - self.step_started,
            "evaluation_seconds": 0,
            "generated_tokens": self.generated,
        }
        append_rows(Path(arguments.output_dir) / "metrics.jsonl", [MetricsRow.model_validate(row)])
        print("TRL", *(f"{name} {value:.5g}" for name, value in row.items()), sep="  ", flush=True)


if __name__ == "__main__":
    FixedWork(load_config("tiny", sys.argv[2:])).train(int(sys.argv[1]))
