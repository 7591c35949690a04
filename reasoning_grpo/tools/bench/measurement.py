"""Time the real `train_step` on fixed work, with the model's own weights or with random ones."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.launch.stages import RankContext, start_stages, warm_up
from reasoning_grpo.loop import train_step
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weight_files import ReadRows, read_rows
from reasoning_grpo.models.weights import Rows, checkpoint_tensors, plain_config
from reasoning_grpo.output.logger import Logger, MetricsLogger, Platform
from reasoning_grpo.output.metrics import Metrics, speed_metrics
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


@contextmanager
def initial_weights(model_folder: Path, are_random: bool) -> Iterator[tuple[Path, ReadRows]]:
    """Yield the ranks' model folder and the reader of its weights. With random ones, it holds only the config."""
    if not are_random:
        yield model_folder, read_rows
        return
    settings = plain_config(model_folder)
    settings.update({"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings.model_type]]})
    with tempfile.TemporaryDirectory() as scratch:
        settings.save_pretrained(scratch)
        yield Path(scratch), random_rows


def random_rows(folder: Path, parts: Iterable[Rows]) -> None:
    """Fill rows as `read_rows` does. Each matrix is generated whole, so the weights do not depend on the sharding."""
    shape = model_shape(folder)
    wholes = checkpoint_tensors(shape.model)
    for name, view, first_row in parts:
        if view.ndim == 1:
            view.fill_(0 if name.endswith("bias") else 1)
        else:
            generator = torch.Generator(view.device).manual_seed(derive_seed("weights", name))
            whole = view.new_empty(wholes[name].shape).normal_(0, shape.config.initializer_range, generator=generator)
            view.copy_(whole[first_row : first_row + len(view)])
