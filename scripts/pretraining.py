"""Train a Llama of half a million parameters from scratch. The scripts `pretrain_*_model.py` supply the text."""

import argparse
import random
import re
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from reasoning_grpo.models.folders import model_sha256

BATCH_TOKENS, LEARNING_RATE, IGNORED = 2048, 3e-3, -100
Text = list[str]  # its parts alternate: the model reads the first, learns to write the second, and so on
Texts = Callable[[random.Random], Iterator[Text]]


def make_tokenizer(pieces: list[str]) -> Tokenizer:
    """Make each piece one token."""
    vocabulary = {piece: token for token, piece in enumerate(["<eos>", "<unk>", *pieces])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    longest_first = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<eos>", "<unk>"])
    return tokenizer


def labelled(tokenizer: Tokenizer, text: Text) -> Tensor:
    """Return each token with its label, (length, 2)."""
    parts = [tokenizer.encode(part).ids for part in text]
    return torch.tensor(
        [(token, token if number % 2 else IGNORED) for number, ids in enumerate(parts) for token in ids]
    )


def batches(tokenizer: Tokenizer, source: Texts, chance: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield input ids and labels, each (texts, length). A batch holds texts of about one length."""
    endless = source(chance)
    while True:
        texts = [labelled(tokenizer, text) for text in islice(endless, 4000)]
        made: list[list[Tensor]] = [[]]
        for text in sorted(texts, key=len):
            if (len(made[-1]) + 1) * len(text) > BATCH_TOKENS:
                made.append([])
            made[-1].append(text)
        chance.shuffle(made)
        for batch in made:
            input_ids, labels = pad_sequence(batch, batch_first=True, padding_value=IGNORED).unbind(-1)
            yield input_ids.clamp(min=0), labels


def pretrain(tokenizer: Tokenizer, source: Texts, steps: int, seed: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 128}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    ids = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **attention, **ids, initializer_range=0.04))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    start = time.monotonic()
    for step, (input_ids, labels) in zip(range(steps), batches(tokenizer, source, random.Random(seed)), strict=False):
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


def main(description: str, pieces: list[str], source: Texts, steps: int, head_gain: int = 1) -> None:
    """`head_gain` moves scale from the head to the norm before it. No logit changes, but Adam moves them faster."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="a new folder for the model")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} already exists. Give a new folder.")
    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    tokenizer = make_tokenizer(pieces)
    model = pretrain(tokenizer, source, options.steps, options.seed).requires_grad_(False)
    model.model.norm.weight.mul_(head_gain)
    model.lm_head.weight.div_(head_gain)
    model.bfloat16().save_pretrained(options.folder)
    special = {"eos_token": "<eos>", "pad_token": "<eos>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(options.folder)
    print(f"Wrote {options.folder}. Its model.sha256 is {model_sha256(options.folder)}.")
