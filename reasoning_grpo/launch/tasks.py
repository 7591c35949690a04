"""What a rank does for `run` and for `evaluate`."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from reasoning_grpo import activity
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.environments.classes import tool_schemas
from reasoning_grpo.launch.stages import RankContext, start_rollouts, start_stages, warm_up
from reasoning_grpo.loop import train_to_target
from reasoning_grpo.models.folders import model_sha256
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.models.writing import export_model
from reasoning_grpo.output.log import read_log
from reasoning_grpo.output.logger import Logger, RunLogger
from reasoning_grpo.output.mllog import EventLog
from reasoning_grpo.output.rows import EvalRow, GroupRow, append_rows
from reasoning_grpo.output.saving import Checkpoints
from reasoning_grpo.records import group_samples
from reasoning_grpo.rollout.environment import VerifiedEnvironment, open_reward_function, peer_group, shared_among
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.rollout.responder import open_responder
from reasoning_grpo.training.learner import Learner
from reasoning_grpo.verifier import CONTRACT_VERSION

REVISITED_PROBLEMS, REVISITED_SAMPLES = 3, 8


def run(rank: RankContext, is_submitted: bool = False) -> None:
    """Only rank 0 is told whether the run is one of a submission's."""
    config, folder, job = rank.config, rank.folder, rank.job
    with verified_environment(rank) as environment:
        rollouts, learner = start_stages(rank, environment)
        logger = RunLogger(config, folder) if job.is_main else Logger()
        checkpoints = Checkpoints(config, folder, job, learner)
        start = checkpoints.restore()
        rollouts.samples = {sample.id: sample for sample in start.samples}
        logger.record_start(start.step)
        logger.record_platform(warm_up(rank, rollouts, learner, start.step))

        data = folder.data if job.is_main else None
        if config.eval.target is None and start.step == 0:  # a time to target allows no look at the data beforehand
            logger.record_initial_evaluation(rollouts.evaluate(data.load("eval") if data else [], config.eval.samples))
        train_to_target(config, data, start.step + 1, rollouts, learner, checkpoints, logger)

        if job.broadcast(job.is_main and is_submitted and read_log(folder.log).succeeded):
            _keep_passing_weights(rank, learner)
        _revisit_first_problems(rank, rollouts)
        peaks = job.everyone.gather(rollouts.memory.gib(), range(job.everyone.ranks))
        if job.is_main:
            folder.memory.write_text(json.dumps({"peak_gib_by_rank": peaks}) + "\n")
        rollouts.close()


def _keep_passing_weights(rank: RankContext, learner: Learner | None) -> None:
    """Save the model in the precision of computation, off the clock, and log its hash."""
    activity.phase, weights = activity.SAVING, learner.trainer.weights() if learner else []
    if rank.job.is_main:
        export_model(
            weights, rank.model_folder, rank.folder.passing_weights, str(rank.job.dtype).removeprefix("torch.")
        )
        EventLog(rank.folder.log).point("passing_weights_sha256", model_sha256(rank.folder.passing_weights))
    else:
        deque(weights, maxlen=0)
    rank.job.barrier()
    activity.phase = "the work after the run"


def _revisit_first_problems(rank: RankContext, rollouts: RolloutManager) -> None:
    """Sample a few of step 1's problems again, off the clock, so that the report can show what changed."""
    config, problems = rank.config, []
    if rank.job.is_main:
        order = ProblemOrder(rank.folder.data.load("train"), config.seed or 0, config.prompts_per_step)
        problems = order.problems(1)[:REVISITED_PROBLEMS]
    groups = group_samples(rollouts.evaluate(problems, min(config.selection.candidates, REVISITED_SAMPLES)))
    if rank.job.is_main:
        append_rows(rank.folder.revisited, map(GroupRow.of, groups))


def evaluate(rank: RankContext, data: PreparedData) -> None:
    config, job = rank.config, rank.job
    with verified_environment(rank) as environment:
        rollouts = start_rollouts(rank, environment, for_training=False)
        engine = job.everyone.all_gather(rollouts.worker and rollouts.worker.engine.name)[-1]
        if job.is_main:
            print(f"Engine: {engine}", file=sys.stderr, flush=True)
        per_problem = config.evaluate.samples or config.eval.samples
        samples = rollouts.evaluate(data.load("eval") if job.is_main else [], per_problem)
        if job.is_main:
            rows = (EvalRow.of(sample, config.reports_reward) for sample in samples)
            append_rows(rank.folder.evaluation(0), rows)
        rollouts.close()


@contextmanager
def verified_environment(rank: RankContext, contract: int = CONTRACT_VERSION) -> Iterator[VerifiedEnvironment]:
    config, peers = rank.config, peer_group(rank.layout.engine.ranks if rank.job.generates else 1)
    tokens = Tokens(rank.model_folder, config, tool_schemas(config.environment.name))
    with open_reward_function(config, contract) as reward_function, open_responder(config, tokens, peers) as responder:
        yield VerifiedEnvironment(config, tokens, shared_among(peers, reward_function), responder)
