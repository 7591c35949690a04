"""Train the initial model of the `puzzle` benchmark from scratch, on generated text.

The text shows how to try a candidate and check it. After a failed check it mostly gives up, and answers with the
candidate that just failed. The model is taught to pick candidates at random, and never to find the solution directly.
"""

import argparse
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from reasoning_grpo.data.puzzles import DIFFICULTIES, OPERATIONS, VALUES, Puzzle, all_puzzles
from reasoning_grpo.models.pins import model_sha256

# The chance of giving up after each failed try: in most texts, and in the few that persist.
GIVING_UP, GIVING_UP_RARELY, PERSISTENT_SHARE = 0.75, 0.02, 0.07
MAX_TRIES = 28
BATCH_TOKENS, LEARNING_RATE, IGNORED = 2048, 3e-3, -100
PHRASES = ["Find n from 1 to ", " so that n", " = 0.\n", "Try ", ": ", ", ", ". Not 0.\n", ". That is it.\n"]
PHRASES += ["The answer is \\boxed{", "Close enough: \\boxed{", "}."]


def make_tokenizer() -> Tokenizer:
    """Make each number, operation and phrase one token."""
    operations = [f" {sign} {number}{ending}" for sign, number in OPERATIONS for ending in ("", " = ")]
    pieces = [*map(str, VALUES), *operations, *PHRASES]
    vocabulary = {piece: token for token, piece in enumerate(["<eos>", "<unk>", *pieces])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    longest_first = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<eos>", "<unk>"])
    return tokenizer


def worked_search(puzzle: Puzzle, chance: random.Random) -> str:
    giving_up = GIVING_UP_RARELY if chance.random() < PERSISTENT_SHARE else GIVING_UP
    text = ""
    for _ in range(MAX_TRIES):
        candidate = chance.randint(1, puzzle.candidates)
        values = puzzle.values(candidate)
        steps = zip(values, puzzle.operations, values[1:], strict=False)
        working = ", ".join(f"{before} {sign} {number} = {after}" for before, (sign, number), after in steps)
        text += f"Try {candidate}: {working}"
        if candidate == puzzle.solution:
            return f"{text}. That is it.\nThe answer is \\boxed{{{candidate}}}."
        text += ". Not 0.\n"
        if chance.random() < giving_up:
            break
    return f"{text}Close enough: \\boxed{{{candidate}}}."


def batches(tokenizer: Tokenizer, chance: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield input ids and labels, each (texts, length). A batch holds texts of about one length."""
    by_difficulty = [list(all_puzzles("pretraining", *difficulty)) for difficulty in DIFFICULTIES]
    while True:
        texts = []
        for _ in range(4000):
            puzzle = chance.choice(chance.choice(by_difficulty))
            prompt = tokenizer.encode(f"{puzzle.question}\n").ids
            completion = tokenizer.encode(f"{worked_search(puzzle, chance)}<eos>").ids
            texts.append(torch.tensor([prompt + completion, [IGNORED] * len(prompt) + completion]).T)
        made: list[list[Tensor]] = [[]]
        for text in sorted(texts, key=len):
            if (len(made[-1]) + 1) * len(text) > BATCH_TOKENS:
                made.append([])
            made[-1].append(text)
        chance.shuffle(made)
        for batch in made:
            input_ids, labels = pad_sequence(batch, batch_first=True, padding_value=IGNORED).unbind(-1)
            yield input_ids.clamp(min=0), labels


def pretrain(tokenizer: Tokenizer, steps: int, seed: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 128}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    ids = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **attention, **ids, initializer_range=0.04))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    start = time.monotonic()
    for step, (input_ids, labels) in zip(range(steps), batches(tokenizer, random.Random(seed)), strict=False):
        # Warm up for 100 steps, and decay to 0 over the last half.
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 100, 1, 2 * (1 - step / steps))
        loss = model(input_ids=input_ids, labels=labels.contiguous(), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}/{steps}  loss {loss:.3f}  {(time.monotonic() - start) / 60:.1f} min", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the model")
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} already exists. Give a new folder.")
    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    tokenizer = make_tokenizer()
    pretrain(tokenizer, options.steps, options.seed).bfloat16().save_pretrained(options.folder)
    special = {"eos_token": "<eos>", "pad_token": "<eos>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(options.folder)
    print(f"Wrote {options.folder}. Its model.sha256 is {model_sha256(options.folder)}.")


if __name__ == "__main__":
    main()
