"""What each hand-tuned part of the Transformers engine gains on a CPU. The last line of stdout is JSON.

It times the engine whole, and with one part at a time replaced by the plain way, on three kinds of work.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from bench_trl import SMALL_MODEL

from reasoning_grpo.config import load_config
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Request
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.rollout.transformers import engine as decoding
from reasoning_grpo.rollout.transformers import row_cache
from reasoning_grpo.runtime.launch.inputs import ready_data
from reasoning_grpo.runtime.launch.torchrun import ALLOCATOR_SETTINGS


def copying_update(layer: Any, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> list[torch.Tensor]:
    """As Transformers' own cache, which copies itself for every token."""
    return [one.clone() for one in IN_PLACE(layer, keys, values)]


IN_PLACE = row_cache._Layer.update
WITHOUT: dict[str, Any] = {
    "nothing": [],
    "packed weights": [(decoding, "pack_linear_layers", lambda model: {})],
    "shared starts": [(decoding.SharedStarts, "applied", lambda *_: nullcontext())],
    "grouped attention": [(decoding, "GROUPED_ATTENTION", "sdpa")],
    "the cache in place": [(row_cache._Layer, "update", copying_update)],
}


def main() -> None:
    if not ALLOCATOR_SETTINGS.items() <= os.environ.items():  # they are read when a process starts
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | ALLOCATOR_SETTINGS))
    config = load_config("tiny")
    folder = fetch_model(config.model)
    tokens = Tokens(folder, config)
    prompts = [tokens.prompt_ids(one.question) for one in ready_data(config, folder).load("eval")]
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(SMALL_MODEL))
        works = {
            "step": (folder, tokens.stop_ids, [Request(prompts[n // 8], n, 1.0, 24) for n in range(64)]),
            # A trained model's answers have about ten tokens.
            "evaluation": (folder, tokens.stop_ids, [Request(prompt, 0, 0.0, 10) for prompt in prompts]),
            "long": (
                Path(scratch),
                [],
                [Request([n // 8], n, 1.0, 512) for n in range(32)],
            ),
        }
        seconds: dict[str, dict[str, float]] = {part: {} for part in WITHOUT}
        for _ in range(2):  # the better of two, in turn, since the machine's speed drifts
            for name, (model, stop_ids, requests) in works.items():
                for part, changes in WITHOUT.items():
                    with ExitStack() as stack:
                        for change in changes:
                            stack.enter_context(patch.object(*change))
                        setup = EngineSetup(
                            model, torch.device("cpu"), torch.float32, stop_ids, 1024, config.system, for_training=True
                        )
                        engine, start = decoding.TransformersEngine(setup), time.perf_counter()
                        engine.generate(requests)
                        seconds[part][name] = min(time.perf_counter() - start, seconds[part].get(name, 1e9))
    for part, own in seconds.items():
        print(f"Without {part:32}", *(f"{name} {own[name] / seconds['nothing'][name]:.2f}" for name in works))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
