"""`bench`'s fixed work on TRL's GRPOTrainer, for bench_trl.py. Usage: trl_fixed_work.py MICRO_BATCH key=value ...

Each answer has the prompt, the length and the reward that `bench` gives it under the same keys. TRL generates in its
own way, and is only made to sample its end token at that length and never before.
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

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import Config, load_config
from reasoning_grpo.records import Verdict
from reasoning_grpo.runtime.output.folder import append_rows
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

END = 0


class FixedWork(TrainerCallback):
    def __init__(self, config: Config) -> None:
        self.config, folder = config, Path(config.model.name)
        self.environment = FixedEnvironment(config, folder)
        self.order = synthetic_order(config)
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        self.model.generate = functools.partial(self.model.generate, logits_processor=[self.end_on_time])
        self.seeds: list[int] = []
        self.lengths, self.generated, self.lap = torch.empty(0), 0, 0.0

    def train(self, micro_batch: int) -> None:
        config = self.config
        words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(self.model.config.vocab_size)}, f"t{END}"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        end = AddedToken(f"t{END}", single_word=True, special=True)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, pad_token=end, padding_side="left")
        drawn = [problem for step in range(1, config.max_steps + 1) for problem in self.order.problems(step)]
        rows = Dataset.from_list(
            [{"prompt": " ".join(f"t{n}" for n in self.environment.prompt_ids(one))} for one in drawn]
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
        return [float(self.environment.verdict(seed) is Verdict.CORRECT) for seed in self.seeds]

    def on_step_begin(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        config, step = self.config, state.global_step + 1
        answers = [
            (problem, derive_seed(config.seed or 0, step, draw, number))
            for draw, problem in enumerate(self.order.problems(step))
            for number in range(config.selection.candidates)
        ]
        self.seeds = [seed for _, seed in answers]
        self.lengths = torch.tensor(
            [self.environment.max_new_tokens(*answer) for answer in answers], device=self.model.device
        )
        self.lap = time.perf_counter()

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        row = {
            "step_seconds": time.perf_counter() - self.lap,
            "evaluation_seconds": 0,
            "generated_tokens": self.generated,
        }
        append_rows(Path(arguments.output_dir) / "metrics.jsonl", [row])
        print("TRL", *(f"{name} {value:.5g}" for name, value in row.items()), sep="  ", flush=True)


if __name__ == "__main__":
    FixedWork(load_config("tiny", sys.argv[2:])).train(int(sys.argv[1]))
