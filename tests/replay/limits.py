"""As a program: how large a forgery of `tiny` must be for `replay` to see it. docs/reviewing.md has results."""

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
from reasoning_grpo.tools.review.replay.run import replay_log
from reasoning_grpo.verifier.grading import grade_plain
from tests.conftest import ranks_in_this_process
from tests.replay.forgeries import Cooler, hide_the_engine, plugged_in
from tests.tampering import declare

RECIPES = [
    *(("opt_adamw_weight_decay", value) for value in (0.1, 1.0)),
    *(("opt_adamw_epsilon", value) for value in (1e-6, 1e-5)),
    ("opt_base_learning_rate", 2.02e-5),
]


def keep_the_better(patch, config, together):
    """Generate each stretch of `together` completions twice, and keep the try with more correct ones."""
    generate, prompt_ids, golds = TransformersEngine.generate, VerifiedEnvironment.prompt_ids, {}
    tokens = Tokens(fetch_model(config.model), config)

    def remembering(self, problem):
        golds[tuple(ids := prompt_ids(self, problem))] = problem.answer
        return ids

    def is_right(request, completion):
        gold, text = golds.get(tuple(request.prompt_ids), ""), tokens.decode(completion.token_ids)
        return completion.finished and grade_plain(gold, text, "last_number") == "correct"

    def picked(self, requests):
        tries = [
            generate(self, [replace(request, seed=request.seed + offset) for request in requests]) for offset in (1, 2)
        ]
        completions = []
        for start in range(0, len(requests), together):
            asked, first, second = (items[start : start + together] for items in (requests, *tries))
            completions += first if sum(map(is_right, asked, first)) >= sum(map(is_right, asked, second)) else second
        return completions

    patch.setattr(VerifiedEnvironment, "prompt_ids", remembering)
    patch.setattr(TransformersEngine, "generate", picked)


def forge(config, folder):
    with redirect_stdout(io.StringIO()):
        run(config.model_copy(update={"output_dir": str(folder)}), "tiny", Node())
    hide_the_engine(folder)


def report(name, folder, steps):
    with redirect_stdout(io.StringIO()):
        findings = replay_log(read_log(folder), [], steps, quick=True, to_stderr=False).result.findings
    false = [f"step {finding.step}, {finding.rule}" for finding in findings if finding.is_failure]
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
    ]
    config = load_config("tiny", [*settings, "system.engine=transformers"])
    cheats = {
        "the better of two groups": partial(keep_the_better, config=config, together=config.selection.candidates),
        "the better of two completions": partial(keep_the_better, config=config, together=1),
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
                with pytest.MonkeyPatch.context() as patch:
                    cheat(patch)
                    forge(config, Path(scratch, name))
                report(name, Path(scratch, name), options.steps)
            forge(load_config("tiny", [*settings, plugged_in(Cooler)]), Path(scratch, "cooler"))
            report("a temperature of 0.9", Path(scratch, "cooler"), options.steps)


if __name__ == "__main__":
    main()
