"""Timing the real step on fixed work, and what the steps add up to."""

import time
from dataclasses import dataclass
from statistics import fmean, stdev

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.phases import traced
from reasoning_grpo.loop import train_step
from reasoning_grpo.models.weight_files import ReadRows
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_stages, warm_up
from reasoning_grpo.runtime.output.logger import Metrics, MetricsWriter, Platform
from reasoning_grpo.runtime.output.metrics import speed_metrics
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

MEASURE = "reasoning_grpo.tools.bench.measurement:measure"


@dataclass(frozen=True)
class Measurement:
    system: SystemConfig
    platform: Platform
    steps: list[Metrics]  # the timed ones
    ends_ms: list[float]  # the time at which each began, and at which the last ended

    def means(self) -> Metrics:
        """A rate is the ratio of the totals, and the peak is the highest."""
        means = {name: fmean(step[name] for step in self.steps) for name in self.steps[0]}
        peak = max(step["peak_memory_gib"] for step in self.steps)
        return means | speed_metrics(means, self.system) | {"peak_memory_gib": peak}

    def spread(self, name: str) -> dict[str, float | None]:
        values = [step[name] for step in self.steps]
        return {"min": min(values), "max": max(values), "deviation": stdev(values) if len(values) > 1 else None}


def measure(rank: RankContext, read: ReadRows) -> Measurement:
    """A rank's task. `read` gives the starting weights."""
    config, steps, ends_ms = rank.config, [], []
    workers, learner = start_stages(rank, FixedEnvironment(config, rank.model_folder), read)
    platform, order = warm_up(rank, workers, learner), synthetic_order(config)
    if writer := MetricsWriter(config, rank.folder) if rank.job.is_main else None:
        writer.introduce(platform)
        writer.start_clock()
    workers.barrier()
    for step in range(1, config.max_steps + 1):
        with traced(rank.folder.trace(step) if writer and step in config.system.profile_steps else None):
            metrics = train_step(step, order, workers, learner) | workers.lap()
        ends_ms.append(time.time() * 1000)
        if writer:
            summary = f"{metrics['generated_tokens']:,} tokens  gap {metrics['logprob_gap']:.0e}"
            steps.append(writer.write(step, metrics, summary))
    if writer:
        writer.close()
    workers.close()
    return Measurement(config.system, platform, steps[1:], ends_ms)
