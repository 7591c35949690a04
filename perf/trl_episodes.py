"""Run `bench`'s episodes on TRL's `environment_factory`. Usage: trl_episodes.py MICRO_BATCH BENCHMARK key=value ...

Each turn and each reply has the length that `bench` gives it under the same keys. TRL generates, parses and calls the
tool in its own way, and is only made to end each turn on time, with a tool call of one token.
"""

import sys
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOTrainer
from trl_baseline import trl_arguments
from trl_fixed_work import END, FixedWork, word_tokenizer

from reasoning_grpo.config import load_config

CALL, START = 1, 2  # the tokens that call the tool, and that open the model's turn
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }} {% if message.tool_calls %}{{ message.tool_calls }} t0 "
    "{% endif %}{% endfor %}{% if add_generation_prompt %}t2 {% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "t2",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open_pattern": r"\bt1\b",
            "close_pattern": r"\bt0\b",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "look", "arguments": {}}},
        },
    },
}


def words(token_ids: list[int]) -> str:
    """Spell all but the last token, in whose place the chat template puts START."""
    return " ".join(f"t{max(token, START + 1)}" for token in token_ids[:-1])


class Lookup:
    def reset(self, reply: str, **row: Any) -> None:
        self._reply = reply

    def look(self) -> str:
        """Return the reply."""
        return self._reply


class FixedEpisodes(FixedWork):
    turn = position = 0

    def train(self, micro_batch: int) -> None:
        config, environment = self.config, self.environment
        tokenizer = word_tokenizer(self.model.config.vocab_size)
        tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
        rows = [
            {
                "prompt": [{"role": "user", "content": words(environment.prompt_ids(problem))}],
                "reply": words(environment.random_ids(config.bench.reply_tokens, problem.id)),
            }
            for step in range(1, config.max_steps + 1)
            for problem in self.order.problems(step)
        ]
        trainer = GRPOTrainer(
            self.model,
            self.reward,
            trl_arguments(config, micro_batch),
            Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[self],
            environment_factory=Lookup,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    def end_on_time(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        turns = self.config.bench.turns
        sampled = self.lengths - (turns - 1) * self.config.bench.reply_tokens
        self.position += 1
        left = sampled * (self.turn + 1) // turns - sampled * self.turn // turns - self.position
        logits[:, : START + 1] = -torch.inf
        logits[left == 0, END] = 1e4
        if self.turn + 1 < turns:
            logits[left == 1, CALL] = 1e4
        if left.max() == 0:
            self.turn, self.position = (self.turn + 1) % turns, 0
        return logits

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        if list(map(len, completion_ids)) != self.lengths.tolist():
            sys.exit("TRL's episodes do not have the lengths of `bench`'s.")
        rewards, bench = super().reward(completion_ids), self.config.bench
        self.generated -= len(completion_ids) * (bench.turns - 1) * bench.reply_tokens
        return rewards


if __name__ == "__main__":
    FixedEpisodes(load_config(sys.argv[2], sys.argv[3:])).train(int(sys.argv[1]))
