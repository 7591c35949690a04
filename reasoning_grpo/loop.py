"""The benchmark: train with GRPO until the held-out accuracy reaches its target.

    generate ─▶ compute_rewards ─▶ select_samples ─▶ assign_advantages ─▶ learner.update ─▶ sync_weights
       ▲                                                                                         │
       └───────────────── until an evaluation reaches the target ◀───────────────────────────────┘

Every rank runs this loop. By default each rank is both a rollout worker and a trainer (colocated). With
system.rollout_ranks the two roles have separate ranks (disaggregated), and each passes through the other's calls.
Rank 0 is also the controller: only it has the problems and sees whole groups, and it sends the other ranks their work.

Step n trains on its own problems, and produces version n of the weights. By default, version n − 1 generates its
completions. Under rollout.max_lag older versions do, as algorithm/schedule.py describes.
"""

import gc

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.selection import select_candidates
from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import LossConfig, SelectionConfig
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.output.logger import NO_LOGGER, Logger
from reasoning_grpo.output.metrics import Metrics, rollout_metrics
from reasoning_grpo.output.saving import Checkpoints
from reasoning_grpo.records import Group, Progress, accuracy
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.training.learner import Learner


def train_step(
    config: Config,
    step: int,
    problems: ProblemOrder,
    rollouts: RolloutManager,
    learner: Learner | None,  # None on a rank that only generates
    logger: Logger = NO_LOGGER,
) -> Metrics:
    """Run one step of GRPO, and return its metrics."""
    rollouts.start_step()
    probes = rollouts.probe(step)  # under lag, a few fresh completions with which the learner checks the engines

    shard = rollouts.generate(step, problems)  # this worker's samples; under lag, also those of later steps
    rollouts.compute_rewards(shard)
    if not rollouts.overlaps_training:
        rollouts.gather(shard)
    groups = rollouts.take_groups(step)  # this step's alone, on rank 0; the other ranks get none

    with rollouts.timer.phase("selection"):
        for group in groups:
            select_samples(group, config.selection)
            assign_advantages(group, config.loss)
    logger.record_rollouts(step, groups)
    metrics = rollout_metrics(groups) if groups else {}

    rollouts.sleep()  # colocated engines leave their memory to the trainer
    with rollouts.timer.phase("training"):
        metrics |= learner.update(step, groups, probes) if learner else {}
    logger.record_update(step)  # if these weights pass their evaluation, the clock stopped here

    if rollouts.overlaps_training:  # the workers generated for later steps while the trainers made this update
        rollouts.gather(shard)
    rollouts.sync_weights(learner.weights() if learner else None, version=step)
    return metrics


def select_samples(group: Group, selection: SelectionConfig) -> None:
    """Choose `group_size` candidates to train on, or none if no subset has a mean reward within the bounds.

    It sets `group.selected`, and marks those samples `in_loss`.
    """
    rewards = group.rewards
    if chosen := select_candidates(rewards, selection.group_size, selection.strategy, selection.bounds):
        group.selected = [group.samples[candidate] for candidate in chosen]
        group.rescued = select_candidates(rewards, selection.group_size, "first", selection.bounds) is None
    for sample in group.selected:
        sample.in_loss = True


def assign_advantages(group: Group, loss: LossConfig) -> None:
    """Set each selected sample's advantage, from the rewards of the selected samples alone."""
    if group.selected:
        advantages = group_advantages([sample.reward for sample in group.selected], loss.baseline, loss.normalize)
        for sample, advantage in zip(group.selected, advantages, strict=True):
            sample.advantage = advantage


def train_to_target(
    config: Config,
    data: PreparedData | None,  # None on all but rank 0
    first_step: int,
    rollouts: RolloutManager,
    learner: Learner | None,
    checkpoints: Checkpoints,
    logger: Logger,
) -> None:
    """Repeat `train_step`, with evaluations and checkpoints, until the target is reached or max_steps have run."""
    rollouts.job.barrier()
    logger.start_run()
    rollouts.job.barrier()  # the clock starts before any rank touches the data
    train_problems, eval_problems = (data.load("train"), data.load("eval")) if data else ([], [])
    logger.record_data(train_problems, eval_problems)
    problems = ProblemOrder(train_problems, config.seed or 0, config.prompts_per_step)
    gc.freeze()  # or each of vLLM's garbage collections would search all the problems

    reached = False
    for step in range(first_step, config.max_steps + 1):
        with rollouts.timer.traced(step):
            logger.start_step(step)
            metrics = train_step(config, step, problems, rollouts, learner, logger)
            if config.evaluation_scheduled(step) or step == config.max_steps:
                logger.start_evaluation(step)
                samples = rollouts.evaluate(eval_problems, config.eval.samples, step)
                logger.record_evaluation(step, samples)
                with rollouts.timer.phase("evaluation"):
                    reached = rollouts.job.broadcast(bool(samples) and config.eval.is_reached_by(accuracy(samples)))
            logger.record_step(step, metrics | rollouts.performance_metrics())
        progress = Progress(step, list(rollouts.samples.values()))
        if reached or step == config.max_steps:
            break
        checkpoints.save_if_due(progress)

    logger.stop_run(reached)
    checkpoints.save_last(progress)  # off the clock
