"""The benchmark. Every rank runs this loop, and passes straight through the parts that its role lacks.

problems ─▶ rollout ─▶ verifier ─▶ candidate selection ─▶ token advantages
               ▲                                                 │
            weights ◀─ AdamW ◀─ clipped token loss ◀─ packing ◀──┘
               │
      held-out evaluation ─▶ target reached?

Step n trains on its own problems, and publishes version n of the weights. algorithm/schedule.py says which versions
generate its answers. Only the first rank has the data and sees whole groups. Each other rank is sent its own work.
"""

import gc

from reasoning_grpo.config import Config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.phases import traced
from reasoning_grpo.records import Progress
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runtime.output.logger import NO_JOURNAL, Journal, Metrics
from reasoning_grpo.runtime.output.metrics import rollout_metrics
from reasoning_grpo.runtime.output.saving import Checkpoints
from reasoning_grpo.training.learner import Learner, NoLearner


def train_step(
    step: int,
    order: ProblemOrder,
    workers: Workers,
    learner: Learner | NoLearner,
    journal: Journal = NO_JOURNAL,
) -> Metrics:
    workers.timer.start_lap()
    probes = workers.probe(step)
    groups = workers.rounds.groups(step, order)  # separate workers may go on with later steps' answers
    journal.record_rollouts(step, groups)
    figures = rollout_metrics(groups) if groups else {}
    workers.sleep()
    with workers.timer.phase("training"):
        metrics = learner.update(step, groups, probes)
    journal.record_update(step)  # if these weights pass, the clock stopped here
    workers.rounds.finish()
    workers.publish(learner.weights(), version=step)
    return metrics | figures


def train_to_target(
    config: Config,
    data: PreparedData | None,
    progress: Progress,
    workers: Workers,
    learner: Learner | NoLearner,
    checkpoints: Checkpoints,
    journal: Journal,
) -> None:
    workers.barrier()
    journal.start_run()
    workers.barrier()  # the clock starts before any rank touches the data
    train_problems, eval_problems = (data.load("train"), data.load("eval")) if data else ([], [])
    journal.record_data(train_problems, eval_problems)
    order = ProblemOrder(train_problems, config.seed or 0, config.prompts_per_step)
    gc.freeze()  # or each of vLLM's garbage collections would search all the problems

    reached = False
    for step in range(progress.step + 1, config.max_steps + 1):
        with traced(journal.trace_path(step)):
            journal.start_step(step)
            metrics = train_step(step, order, workers, learner, journal)
            if config.evaluation_scheduled(step) or step == config.max_steps:
                journal.start_evaluation(step)
                answers = workers.evaluate(eval_problems, config.eval.samples, step)
                journal.record_evaluation(step, answers)
                reached = workers.accuracy(answers) >= config.eval.target
            journal.record_step(step, metrics | workers.lap())
        progress = Progress(step, drafts=workers.rounds.drafts)
        if reached or step == config.max_steps:
            break
        checkpoints.save_if_due(progress)

    journal.stop_run(reached)
    checkpoints.save_last(progress)  # off the clock
