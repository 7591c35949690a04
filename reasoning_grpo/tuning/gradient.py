"""The gradient of one fixed batch: saved under one system, and compared under another."""

import json
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.job import Job, join_job
from reasoning_grpo.distributed.shards import whole
from reasoning_grpo.records import Candidate, Completion, Group, Problem, Verdict
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.training.trainer import Trainer
from reasoning_grpo.tuning.fixed_work import FixedEnvironment

GROUPS = 8
# What rounding may explain, as a share of the gradient's norm.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}


def save_gradient(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _gradient(config, model_folder) as (job, gradient):
        dcp.save(gradient, checkpoint_id=folder.path / "gradient")
        if job.leads:
            (folder.path / "tolerance.json").write_text(json.dumps(TOLERANCES[job.dtype]))


def compare_gradient(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _gradient(config, model_folder) as (job, gradient):
        saved = {name: torch.empty_like(tensor) for name, tensor in gradient.items()}
        dcp.load(saved, checkpoint_id=folder.path / "gradient")
        difference = _norm([gradient[name] - saved[name] for name in saved]) / _norm(list(saved.values()))
        if job.leads:
            tolerance = max(TOLERANCES[job.dtype], json.loads((folder.path / "tolerance.json").read_bytes()))
            result = {"difference": difference, "tolerance": tolerance}
            (folder.path / "comparison.json").write_text(json.dumps(result))


@contextmanager
def _gradient(config: Config, model_folder: Path) -> Iterator[tuple[Job, dict[str, Any]]]:
    with join_job(config.system) as job:
        trainer = Trainer(config, model_folder, job)
        trainer.accumulate_gradient(trainer.make_batch(made_up_groups(config, model_folder)))
        yield job, trainer.policy.gradient()


def made_up_groups(config: Config, model_folder: Path) -> list[Group]:
    """Ragged answers drawn from the prompt's tokens. The second group has no advantage, so it may be skipped."""
    environment, size, groups = FixedEnvironment(config, model_folder), config.selection.group_size, []
    for draw in range(GROUPS):
        noise, problem = random.Random(draw), Problem(str(draw), "", "")
        group = Group(draw, problem, environment.prompt_ids(problem), weights_version=0, chosen=list(range(size)))
        for number in range(size):
            ids = noise.choices(group.prompt_ids, k=noise.randint(1, config.rollout.max_new_tokens))
            verdict = Verdict.CORRECT if number % 2 and draw != 1 else Verdict.WRONG
            # So unlikely under the engine that every importance weight is at its cap.
            group.candidates.append(Candidate(Completion(ids, [-1000.0] * len(ids), finished=True), "", verdict))
        group.advantages = group_advantages(group.rewards, config.loss.baseline, config.loss.normalize)
        groups.append(group)
    return groups


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(whole(tensor.square().sum()).item() ** 0.5 for tensor in tensors))
