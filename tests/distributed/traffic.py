"""A step whose batch grows with the job. Rank 0 notes the bytes that each received."""

import json

from reasoning_grpo.config import load_config
from reasoning_grpo.launch.stages import rank_context, start_stages, warm_up
from reasoning_grpo.loop import train_step
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order


def note_traffic(model, job, output):
    keys = [f"system.ranks={job.ranks}", f"prompts_per_step={2 * job.ranks}", "bench.spread=0", "division=open"]
    keys += ["selection.bounds=null", "system.skip_zero_advantage=false", "system.engine=transformers"]
    keys += ["selection.candidates=2", "selection.group_size=2"]  # so that each completion comes with its prompt
    rank = rank_context(load_config("tiny", keys), None, model, job)
    rollouts, learner = start_stages(rank, FixedEnvironment(rank.config, model))
    warm_up(rank, rollouts, learner)
    before = job.everyone.received_bytes
    train_step(rank.config, 1, synthetic_order(rank.config), rollouts, learner)
    rollouts.performance_metrics()
    received = job.everyone.all_gather(job.everyone.received_bytes - before)
    if job.is_main:
        output.write_text(json.dumps(received))
