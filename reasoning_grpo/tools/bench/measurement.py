"""Time the real `train_step` on fixed work."""

import time
from dataclasses import dataclass
from statistics import fmean, stdev

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.loop import train_step
from reasoning_grpo.models.weight_files import ReadRows
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_stages, warm_up
from reasoning_grpo.runtime.output.logger import Logger, MetricsLogger, Platform
from reasoning_grpo.runtime.output.metrics import Metrics, speed_metrics
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order

MEASURE = "reasoning_grpo.tools.bench.measurement:measure"


@dataclass(frozen=True)
class Measurement:
    system: SystemConfig
    platform: Platform
    steps: list[Metrics]  # the timed ones
    ends_ms: list[float]  # when each step ended, starting with the untimed one

    def means(self) -> Metrics:
        """Average the steps. Rates are ratios of totals, and peak memory is the maximum."""
        means = {name: fmean(step[name] for step in self.steps) for name in self.steps[0]}
        peak = max(step["peak_memory_gib"] for step in self.steps)
        return means | speed_metrics(means, self.system) | {"peak_memory_gib": peak}

    def spread(self, name: str) -> dict[str, float | None]:
        values = [step[name] for step in self.steps]
        return {"min": min(values), "max": max(values), "deviation": stdev(values) if len(values) > 1 else None}


def measure(rank: RankContext, read: ReadRows) -> Measurement | None:
    """Run the steps on every rank, and return their metrics on rank 0. `read` gives the initial weights."""
    config, job, ends_ms = rank.config, rank.job, []
    rollouts, learner = start_stages(rank, FixedEnvironment(config, rank.model_folder), read)
    platform, problems = warm_up(rank, rollouts, learner), synthetic_order(config)
    logger = MetricsLogger(config, rank.folder) if job.is_main else Logger()
    logger.record_platform(platform)
    logger.start_run()
    job.barrier()
    for step in range(1, config.max_steps + 1):
        with rollouts.timer.traced(step):
            metrics = train_step(config, step, problems, rollouts, learner, logger) | rollouts.performance_metrics()
        ends_ms.append(time.time() * 1000)
        logger.record_step(step, metrics)
    logger.stop_run(reached=False)
    rollouts.close()
    if not isinstance(logger, MetricsLogger):
        return None
    return Measurement(config.system, platform, logger.steps[1:], ends_ms)
