"""Run `bench`'s work on TRL, for bench_trl.py. Usage: trl_fixed_work.py MICRO_BATCH BENCHMARK key=value ...

Each completion has the prompt, the length and the reward that `bench` gives it under the same keys. TRL generates in
its own way, and is only made to stop at that length and never before. With system.engine=vllm, it has vLLM colocated,
and on a GPU also Liger's kernels.
"""

import copy
import functools
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOTrainer
from trl_baseline import trl_arguments

from reasoning_grpo.config import Config, load_config
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.output.rows import MetricsRow, append_rows
from reasoning_grpo.records import Completion, Sample, SampleId
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

END = 0


def word_tokenizer(vocabulary: int) -> Any:
    """Spell token n as the word tn."""
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(vocabulary)}, f"t{END}"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = AddedToken(f"t{END}", single_word=True, special=True)
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, pad_token=end, padding_side="left")


class FixedWork(TrainerCallback):
    def __init__(self, config: Config) -> None:
        self.config, folder = config, fetch_model_config(config.model)
        self.environment = FixedEnvironment(config, folder)
        self.order = synthetic_order(config)
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        self.model.generate = functools.partial(self.model.generate, logits_processor=[self.end_on_time])
        self.samples: list[Sample] = []  # of this step
        self.lengths, self.generated, self.step_started = torch.empty(0), 0, 0.0

    def train(self, micro_batch: int) -> None:
        config = self.config
        tokenizer = word_tokenizer(self.model.config.vocab_size)
        drawn = [problem for step in range(1, config.max_steps + 1) for problem in self.order.problems(step)]
        rows = Dataset.from_list(
            [{"prompt": " ".join(f"t{n}" for n in self.environment.prompt_ids(problem))} for problem in drawn]
        )
        uses_vllm = config.system.engine == "vllm"
        arguments = trl_arguments(config, micro_batch, **(self.vllm_arguments(tokenizer) if uses_vllm else {}))
        trainer = GRPOTrainer(self.model, self.reward, arguments, rows, processing_class=tokenizer, callbacks=[self])
        if uses_vllm:
            engine = trainer.vllm_generation.llm
            engine.generate = functools.partial(self.generate_to_length, engine.generate)
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    def vllm_arguments(self, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
        """Save the model where vLLM can read it, and return TRL's arguments."""
        on_gpu, folder = torch.cuda.is_available(), f"{self.config.output_dir}/model"
        copy.deepcopy(self.model).to(torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        self.model.name_or_path = folder
        if not on_gpu:
            run_vllm_on_the_cpu(self.config)
        return {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_max_model_length": self.config.max_sequence_length,
            "vllm_importance_sampling_correction": self.config.loss.importance_cap is not None,
            "use_liger_kernel": on_gpu and bool(find_spec("liger_kernel")),
        }

    def generate_to_length(self, generate: Any, prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        of_each = [sampling_params.clone() for _ in prompts]
        for parameters, length in zip(of_each, self.lengths.tolist(), strict=True):
            parameters.max_tokens, parameters.ignore_eos, parameters.stop_token_ids = length, True, []
        return generate(prompts, sampling_params=of_each, **options)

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


def run_vllm_on_the_cpu(config: Config) -> None:
    """Give TRL's vLLM the settings that ours needs there. Its sync must also reach the CPU's packed weights."""
    from trl.generation import vllm_generation

    from reasoning_grpo.rollout.vllm.engine import cpu_arguments

    def sync_weights(generation: Any) -> None:
        weights = ((name, parameter.data) for name, parameter in generation.model.named_parameters())
        generation.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        generation.llm.reset_prefix_cache()

    arguments = cpu_arguments(config.system, model_shape(fetch_model_config(config.model)).family)
    start = vllm_generation.LLM
    vllm_generation.LLM = lambda **of_trl: start(**of_trl | arguments | {"dtype": "float32"})
    vllm_generation.VLLMGeneration.sync_weights = sync_weights


if __name__ == "__main__":
    os.environ.update(rank_environment(1))
    FixedWork(load_config(sys.argv[2], sys.argv[3:])).train(int(sys.argv[1]))
