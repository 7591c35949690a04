"""What a task is given on each rank."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import has_weights
from reasoning_grpo.models.weight_files import require_whole_model
from reasoning_grpo.runtime.launch.jobs import Call
from reasoning_grpo.runtime.launch.memory import layout_with_sleep
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.training.checked import import_trainer


@dataclass(frozen=True)
class RankContext:
    config: Config
    folder: RunFolder
    model_folder: Path
    job: Job
    layout: Layout


def rank_context(config: Config, folder: RunFolder, model_folder: Path, job: Job) -> RankContext:
    """Choose the layout on rank 0 alone, since unlike hosts could disagree and hang."""
    layout = None
    if job.is_main:
        if has_weights(model_folder):
            require_whole_model(model_folder)  # before any engine can crash on it
        layout = layout_with_sleep(config, model_folder, _offers_shards(config.system.trainer))
    layout = job.everyone.broadcast(layout, range(job.everyone.ranks))
    assert layout
    return RankContext(config, folder, model_folder, job, layout)


def _offers_shards(trainer: str) -> bool:
    try:
        return hasattr(import_trainer(trainer), "sharded_weights")
    except BadInput:  # it is reported when the trainer starts
        return False


def perform(call: Call, job: Job) -> Any:
    task = pkgutil.resolve_name(call.task)
    return task(rank_context(call.config, call.folder, call.model_folder, job), *call.arguments)
