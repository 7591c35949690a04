"""The benchmark. Every rank runs this loop.

problems ─▶ rollout ─▶ verifier ─▶ candidate selection ─▶ token advantages
               ▲                                                 │
            weights ◀─ AdamW ◀─ clipped token loss ◀─ packing ◀──┘
               │
      held-out evaluation ─▶ target reached?
"""

from reasoning_grpo.config import Config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.journal import Journal
from reasoning_grpo.phases import PhaseTimer, traced
from reasoning_grpo.records import mean_reward
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.training.trainer import Trainer


def train_to_target(
    config: Config, data: PreparedData, workers: Workers, trainer: Trainer, journal: Journal, timer: PhaseTimer
) -> bool:
    """Returns whether the target was reached."""
    workers.barrier()
    journal.start_run()
    workers.barrier()  # the clock starts before any rank touches the data
    train_problems, eval_problems = data.load("train"), data.load("eval")
    journal.record_data(train_problems, eval_problems)
    order = ProblemOrder(train_problems, config.seed or 0, config.prompts_per_step)

    reached = False
    for step in range(1, config.max_steps + 1):
        with traced(journal.trace_path(step)):
            journal.start_step(step)
            timer.start_lap()
            groups = workers.groups(step, order.problems(step))
            journal.record_rollouts(step, groups)
            with timer.phase("training"):
                metrics = trainer.update(step, groups)
            workers.publish(trainer.policy.weights(), version=step)

            if config.evaluation_scheduled(step) or step == config.max_steps:
                journal.start_evaluation(step)
                answers = workers.evaluate(eval_problems)
                journal.record_evaluation(step, answers)
                reached = mean_reward(answers) >= config.eval.target
            journal.record_step(step, metrics, timer.lap())
        if reached:
            break

    journal.stop_run(reached)
    return reached
