"""As a program, one rank of a job whose batch grows with it. The first notes the bytes that each received in a step."""

import json
import sys
from pathlib import Path

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import join_job
from reasoning_grpo.launch.stages import start_workers, train
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.journal import Journal
from reasoning_grpo.tuning.fixed_work import FixedEnvironment, fixed_config, save_problems


class Counting(Journal):
    def __init__(self, channel):
        self.channel, self.before_step = channel, []

    def start_step(self, step):
        self.before_step.append(self.channel.received_bytes)


if __name__ == "__main__":
    model, folder = Path(sys.argv[1]), RunFolder(Path(sys.argv[2]))
    with join_job(SystemConfig()) as job:
        keys = [f"system.ranks={job.ranks}", f"prompts_per_step={2 * job.ranks}", "bench.spread=0", "division=open"]
        keys += ["selection.bounds=null", "system.skip_zero_advantage=false", "system.engine=transformers"]
        keys += ["selection.candidates=2", "selection.group_size=2"]  # so that each answer comes with its prompt
        config, journal = fixed_config(load_config("tiny", keys), timed_steps=1), Counting(job.everyone)
        if job.leads:
            folder.path.mkdir()
            save_problems(folder.data, config)
        workers = start_workers(config, model, job, FixedEnvironment(config, model), for_training=True)
        train(config, folder, model, folder.data, job, workers, journal)
        received = job.gather(journal.before_step[1] - journal.before_step[0])
        if job.leads:
            (folder.path / "received.json").write_text(json.dumps(received))
