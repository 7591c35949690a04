"""Work whose token counts follow from the seed and the keys alone, for `bench`, `tune` and `doctor`."""

import json
import random
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.data.made_up_lengths import answer_length, prompt_length, require_possible_lengths
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.job import join_job
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.launch.stages import start_workers, train
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Candidate, Problem, Verdict
from reasoning_grpo.rollout.environment import Attempt
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.journal import Journal, MetricsJournal, Platform
from reasoning_grpo.seeds import derive_seed

PROBLEMS = 1024
PLATFORM = "platform.json"
# The loop always evaluates after its last step. This costs one token, and counts toward no figure.
TOKEN_EVALUATION = Problem("evaluation", "evaluation", "")


class FixedEnvironment:
    """Prompts are noise. No token stops an answer, so it has exactly the length that its seed draws."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self.stop_ids: list[int] = []
        self._config = config
        self._vocabulary = range(model_shape(model_folder).config.vocab_size)

    def prompt_ids(self, problem: Problem) -> list[int]:
        config = self._config
        noise = random.Random(derive_seed(config.seed or 0, "prompt", problem.id))
        return noise.choices(self._vocabulary, k=prompt_length(config))

    def max_new_tokens(self, problem: Problem, seed: int) -> int:
        return 1 if problem == TOKEN_EVALUATION else answer_length(self._config, problem.id, seed)

    def verdict(self, seed: int) -> Verdict:
        is_right = random.Random(derive_seed(seed, "reward")).random() < self._config.bench.accuracy
        return Verdict.CORRECT if is_right else Verdict.WRONG

    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]:
        for problem, seed, completion in attempts:
            if len(completion.token_ids) != (due := self.max_new_tokens(problem, seed)):
                raise RunFailed(
                    f"The engine made {len(completion.token_ids)} tokens where {due} were asked for, so the work "
                    "is not fixed. It must stop only at EngineSetup.stop_ids and at max_new_tokens."
                )
        return [Candidate(one.completion, "", self.verdict(one.seed)) for one in attempts]


def fixed_config(config: Config, timed_steps: int) -> Config:
    """The first step is extra: it allocates Adam's state and, under lag, generates several rounds."""
    require_possible_lengths(config)
    untimed = {"eval.first_samples": 2**62, "system.checkpoint_every": 0, "resume": False, "output_dir": None}
    untimed["system.checkpoint_last"] = False
    return changed(config, untimed | {"division": "open", "max_steps": timed_steps + 1, "seed": config.seed or 0})


def made_up_problems(config: Config) -> list[Problem]:
    return [Problem(str(number), "", "") for number in range(max(PROBLEMS, config.prompts_per_step))]


def save_problems(data: PreparedData, config: Config) -> None:
    data.folder.mkdir(exist_ok=True)
    data.save({"train": made_up_problems(config), "eval": [TOKEN_EVALUATION]}, {})


def run_fixed_work(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    """A rank's task."""
    with join_job(config.system) as job:
        workers = start_workers(config, model_folder, job, FixedEnvironment(config, model_folder), for_training=True)
        journal = BenchJournal(config, folder) if job.leads else Journal()
        train(config, folder, model_folder, data, job, workers, journal)
        workers.close()


class BenchJournal(MetricsJournal):
    def record_platform(self, platform: Platform) -> None:
        super().record_platform(platform)
        (self.folder.path / PLATFORM).write_text(json.dumps(asdict(platform)))
