"""What a rank does for `run` and for `evaluate`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.loop import train_to_target
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.rollout.environment import VerifiedEnvironment, open_reward_function, shared_among
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_rollouts, start_stages, warm_up
from reasoning_grpo.runtime.output.logger import Logger, RunLogger
from reasoning_grpo.runtime.output.rows import EvalRow, append_rows
from reasoning_grpo.runtime.output.saving import Checkpoints


def run(rank: RankContext) -> None:
    config, folder, job = rank.config, rank.folder, rank.job
    with _verified_environment(rank) as environment:
        rollouts, learner = start_stages(rank, environment)
        logger = RunLogger(config, folder) if job.is_main else Logger()
        checkpoints = Checkpoints(config, folder, job, learner)
        start = checkpoints.restore()
        rollouts.samples = {sample.id: sample for sample in start.samples}
        if not config.system.keeps_weights:  # from a checkpoint, the run could go on with a higher max_steps
            rollouts.last_step = config.max_steps
        logger.record_start(start.step)
        logger.record_platform(warm_up(rank, rollouts, learner, start.step))

        data = folder.data if job.is_main else None
        train_to_target(config, data, start.step + 1, rollouts, learner, checkpoints, logger)

        peaks = job.everyone.gather(rollouts.memory.gib(), range(job.everyone.ranks))
        if job.is_main:
            folder.memory.write_text(json.dumps({"peak_gib_by_rank": peaks}) + "\n")
        rollouts.close()


def evaluate(rank: RankContext, data: PreparedData) -> None:
    config, job = rank.config, rank.job
    with _verified_environment(rank) as environment:
        rollouts = start_rollouts(rank, environment, for_training=False)
        engine = job.everyone.all_gather(rollouts.worker and rollouts.worker.engine.name)[-1]
        if job.is_main:
            print(f"Engine: {engine}", file=sys.stderr, flush=True)
        per_problem = config.evaluate.samples or config.eval.samples
        samples = rollouts.evaluate(data.load("eval") if job.is_main else [], per_problem)
        if job.is_main:
            rows = (EvalRow.of(sample, with_reward=bool(config.verifier.reward)) for sample in samples)
            append_rows(rank.folder.evaluation(0), rows)
        rollouts.close()


@contextmanager
def _verified_environment(rank: RankContext) -> Iterator[VerifiedEnvironment]:
    peers = rank.layout.engine.ranks if rank.job.generates else 1
    with open_reward_function(rank.config) as reward_function:
        tokens = Tokens(rank.model_folder, rank.config)
        yield VerifiedEnvironment(rank.config, tokens, shared_among(peers, reward_function))
