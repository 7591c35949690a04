"""As a program: how large a forgery of `tiny` must be for `replay` to see it. docs/replay.md has the results."""

import argparse
import io
import os
import shutil
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from reasoning_grpo.commands.replay import replay_log
from reasoning_grpo.commands.run import run
from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.rollout.environment import VerifiedEnvironment
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.launch.torchrun import rank_environment
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.verifier.grading import grade_plain
from tests.conftest import ranks_in_this_process
from tests.replay.forgeries import draw_otherwise, hide_the_engine
from tests.tampering import declare

RECIPES = [
    *(("opt_adamw_weight_decay", value) for value in (0.1, 1.0)),
    *(("opt_adamw_epsilon", value) for value in (1e-6, 1e-5)),
    ("opt_base_learning_rate", 2.02e-5),
]


def keep_the_better(patch, config, together):
    """Of two tries at each stretch of `together` answers."""
    generate, prompt_ids, golds = TransformersEngine.generate, VerifiedEnvironment.prompt_ids, {}
    tokens = Tokens(fetch_model(config.model), config)

    def remembering(self, problem):
        golds[tuple(ids := prompt_ids(self, problem))] = problem.answer
        return ids

    def is_right(request, answer):
        gold, text = golds.get(tuple(request.prompt_ids), ""), tokens.decode(answer.token_ids)
        return answer.finished and grade_plain(gold, text, "last_number") == "correct"

    def picked(self, requests):
        tries = [generate(self, [replace(one, seed=one.seed + offset) for one in requests]) for offset in (1, 2)]
        answers = []
        for start in range(0, len(requests), together):
            asked, first, second = (one[start : start + together] for one in (requests, *tries))
            answers += first if sum(map(is_right, asked, first)) >= sum(map(is_right, asked, second)) else second
        return answers

    patch.setattr(VerifiedEnvironment, "prompt_ids", remembering)
    patch.setattr(TransformersEngine, "generate", picked)


def report(name, folder, steps):
    with redirect_stdout(io.StringIO()):
        findings = replay_log(read_log(folder), [], steps, quick=True, to_stderr=False).result.findings
    false = [f"step {one.step}, {one.rule}" for one in findings if one.is_failure]
    print(f"{name}: {false[0] if false else f'passes {steps} steps'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("honest", type=Path, help="a run of tiny in fp32")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    settings = [
        "division=open",
        "seed=1",
        "data.eval_limit=1",
        f"max_steps={options.steps}",
        "system.engine=transformers",
    ]
    config = load_config("tiny", settings)
    cheats = {
        "the better of two groups": partial(keep_the_better, config=config, together=config.selection.candidates),
        "the better of two answers": partial(keep_the_better, config=config, together=1),
        "a temperature of 0.9": partial(draw_otherwise, temperature=0.9),
    }
    with tempfile.TemporaryDirectory() as scratch:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: f"{scratch}/store"}
        os.environ.update(rank_environment(1) | alone)
        with join_job(config.system) as job, ranks_in_this_process(job):
            for key, value in RECIPES:
                folder = shutil.copytree(options.honest, Path(scratch, f"{key}{value}"))
                declare(folder, "submission_division", "open")
                declare(folder, key, value)
                report(f"{key}={value}", folder, options.steps)
            for name, cheat in cheats.items():
                folder = Path(scratch, name)
                with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()):
                    cheat(patch)
                    run(config.model_copy(update={"output_dir": str(folder)}), "tiny", Node())
                hide_the_engine(folder)
                report(name, folder, options.steps)


if __name__ == "__main__":
    main()
