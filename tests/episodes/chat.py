"""A byte-level tokenizer with real chat templates, and episodes whose turns are scripted."""

import importlib.util
import json
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.environments.classes import tool_schemas
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Problem, Status, messages_of
from reasoning_grpo.rollout.environment import VerifiedEnvironment, open_reward_function
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.rollout.responder import open_responder
from reasoning_grpo.rollout.worker import RolloutWorker

ENVIRONMENTS = "tests.episodes.environments"
END = "<|im_end|>"
SPECIAL = [END, "<|im_start|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>"]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]  # not special
VOCABULARY = 512


def real_template(name):
    """TRL's wheel has them. Importing it would take seconds."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def save_tokenizer(folder, template):
    """Its merges give some texts two spellings in tokens, as a real tokenizer's do."""
    merges = [("a", "b"), ("Ċ", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(text, normalized=False) for text in MARKUP])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, bos_token="<|begin_of_text|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    stop_ids = tokenizer.convert_tokens_to_ids([END, "<|eot_id|>"])
    AutoConfig.for_model("qwen2", vocab_size=VOCABULARY, eos_token_id=stop_ids).save_pretrained(folder)
    return folder


def chat_config(environment, *overrides):
    settings = {
        "division": "open",
        "seed": 1,
        "prompt.chat": True,
        "prompt.template": "{question}",
        "data.max_prompt_tokens": 4000,
        "rollout.max_new_tokens": 2000,
        "environment.name": f"{ENVIRONMENTS}:{environment}" if environment else "null",
        "system.verifier_workers": 1,
    } | dict(setting.split("=", 1) for setting in overrides)
    return load_config("guess", [f"{key}={value}" for key, value in settings.items()])


def chat_tokens(folder, config):
    return Tokens(folder, config, tool_schemas(config.environment.name))


def call(name, **arguments):
    """A tool call as Qwen2.5 and Qwen3 write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngine:
    """It knows an episode by its question, and has only `generate`, like an engine of release 0.4."""

    def __init__(self, tokens):
        self.tokens, self.scripts, self.requests = tokens, {}, []

    def generate(self, requests):
        self.requests += requests
        return list(map(self._complete, requests))

    def _complete(self, request):
        prompt, ids = self.tokens.decode(request.prompt_ids), []
        (script,) = (script for question, script in self.scripts.items() if question in prompt)
        while len(ids) < request.max_new_tokens and not (ids and ids[-1] in self.tokens.stop_ids):
            ids.append(script.popleft())
        return Completion(ids, [-1.0] * len(ids), finished=ids[-1] in self.tokens.stop_ids)


@dataclass
class Stage:
    config: object
    tokens: Tokens
    environment: VerifiedEnvironment
    engine: ScriptedEngine
    rollouts: RolloutManager

    def encode(self, text):
        return self.tokens.tokenizer.encode(text, add_special_tokens=False)

    def text(self, sample):
        return self.tokens.decode(sample.prompt_ids + sample.completion.token_ids, special=True)

    def play(self, *scripts, segment_tokens=None, question="Task #?", end=END, **columns):
        """Return an episode for each script. A turn is a text, which gets its stop token here, or else token ids."""
        problems = [Problem(str(n), question.replace("#", str(n)), "7", columns) for n in range(len(scripts))]
        self.engine.requests, self.engine.scripts = [], {}
        for problem, turns in zip(problems, scripts, strict=True):
            ids = (self.encode(turn + end) if isinstance(turn, str) else turn for turn in turns)
            self.engine.scripts[messages_of(problem.question)[-1]["content"]] = deque(
                token for turn in ids for token in turn
            )
        samples = list(self.rollouts._new_samples(1, problems, 1).values())
        while unfinished := [sample for sample in samples if sample.status is Status.UNFINISHED]:
            self.rollouts.complete(unfinished, 1.0, segment_tokens or self.config.rollout.max_new_tokens)
        return samples


@contextmanager
def open_stage(job, folder, environment, *overrides):
    config = chat_config(environment, *overrides)
    tokens = chat_tokens(folder, config)
    with open_reward_function(config) as reward_function, open_responder(config, tokens) as responder:
        verified, engine = VerifiedEnvironment(config, tokens, reward_function, responder), ScriptedEngine(tokens)
        worker = RolloutWorker(config, engine, verified, torch.float32, VOCABULARY)
        yield Stage(config, tokens, verified, engine, RolloutManager(config, job, Layout(1), verified, worker, None))
