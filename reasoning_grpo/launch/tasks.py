"""What a rank does for `run` and for `evaluate`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.job import Job, join_job
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.launch.stages import start_workers, train
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.rollout.environment import VerifiedEnvironment
from reasoning_grpo.rollout.judging import among_peers, open_judge
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runs.folder import RunFolder, append_rows, evaluation_rows
from reasoning_grpo.runs.journal import Journal
from reasoning_grpo.runs.run_journal import RunJournal


def run(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _verified_workers(config, model_folder, for_training=True) as (job, workers):
        if not config.system.keeps_weights:  # from a checkpoint, the run could go on with a higher max_steps
            workers.rounds.last_step = config.max_steps
        train(config, folder, model_folder, data, job, workers, RunJournal(config, folder) if job.leads else Journal())
        peaks = job.everyone.collect(job.peak_memory_gib(), range(job.everyone.ranks))
        if job.leads:
            folder.memory.write_text(json.dumps({"peak_gib_by_rank": peaks}) + "\n")


def evaluate(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    with _verified_workers(config, model_folder, for_training=False) as (job, workers):
        if job.leads:
            print(f"Engine: {workers.engine_name}", file=sys.stderr, flush=True)
        answers = workers.evaluate(data.load("eval") if job.leads else [], config.evaluate.samples)
        if job.leads:
            append_rows(folder.evaluation(0), evaluation_rows(answers))


@contextmanager
def _verified_workers(config: Config, model_folder: Path, for_training: bool) -> Iterator[tuple[Job, Workers]]:
    with join_job(config.system) as job, open_judge(config) as judge:
        peers = choose_layout(config.system, model_folder).engine.ranks if job.generates else 1
        environment = VerifiedEnvironment(config, Tokens(model_folder, config), among_peers(judge, peers))
        workers = start_workers(config, model_folder, job, environment, for_training)
        yield job, workers
        workers.close()
