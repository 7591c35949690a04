"""What a rank does for `run` and for `evaluate`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.loop import train_to_target
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.rollout.environment import VerifiedEnvironment
from reasoning_grpo.rollout.judging import among_peers, open_judge
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_stages, start_workers, warm_up
from reasoning_grpo.runtime.output.folder import append_rows, evaluation_rows
from reasoning_grpo.runtime.output.logger import Journal, RunJournal
from reasoning_grpo.runtime.output.saving import Checkpoints


def run(rank: RankContext) -> None:
    config, folder, job = rank.config, rank.folder, rank.job
    with _verified_environment(rank) as environment:
        workers, learner = start_stages(rank, environment)
        journal = RunJournal(config, folder) if job.is_main else Journal()
        checkpoints = Checkpoints(config, folder, job, learner)
        start = checkpoints.restore()
        workers.rounds.drafts = start.drafts
        if not config.system.keeps_weights:  # from a checkpoint, the run could go on with a higher max_steps
            workers.rounds.last_step = config.max_steps
        journal.record_start(start.step)
        journal.record_platform(warm_up(rank, workers, learner, start.step))

        train_to_target(config, folder.data if job.is_main else None, start, workers, learner, checkpoints, journal)

        peaks = job.everyone.gather(workers.memory.gib(), range(job.everyone.ranks))
        if job.is_main:
            folder.memory.write_text(json.dumps({"peak_gib_by_rank": peaks}) + "\n")
        workers.close()


def evaluate(rank: RankContext, data: PreparedData) -> None:
    leads = rank.job.is_main
    with _verified_environment(rank) as environment:
        workers = start_workers(rank, environment, for_training=False)
        if leads:
            print(f"Engine: {workers.engine_name}", file=sys.stderr, flush=True)
        samples = rank.config.evaluate.samples or rank.config.eval.samples
        answers = workers.evaluate(data.load("eval") if leads else [], samples)
        if leads:
            append_rows(rank.folder.evaluation(0), evaluation_rows(answers))
        workers.close()


@contextmanager
def _verified_environment(rank: RankContext) -> Iterator[VerifiedEnvironment]:
    peers = rank.layout.engine.ranks if rank.job.generates else 1
    with open_judge(rank.config) as judge:
        yield VerifiedEnvironment(rank.config, Tokens(rank.model_folder, rank.config), among_peers(judge, peers))
