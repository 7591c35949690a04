"""Price a run, a submission and a calibration in device-hours, from an estimated or a measured step time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import MIN_RUNS
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.tools.bench.result import bench_file, read_bench_result
from reasoning_grpo.tools.calibrate.batches import Study, batch_sizes
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.plan.estimate import Estimate

# A step time that was measured with other values of these says nothing about this benchmark.
WORK_KEYS = ["rollout.max_new_tokens", "selection.group_size", "selection.candidates", "optimizer.updates_per_step"]


class DeviceHours(NamedTuple):
    least: float  # if every run passes its first evaluation
    most: float  # if every run goes on to max_steps

    def __str__(self) -> str:
        least, most = (f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" for hours in self)
        return most if least == most else f"{least} to {most}"


@dataclass(frozen=True)
class Pace:
    """The cost of training, which is taken to grow in proportion to the batch."""

    step_seconds: float
    prompts_per_step: int
    devices: int
    is_measured: bool

    def device_hours(self, config: Config, is_open_ended: bool = False) -> DeviceHours:
        per_step = self.step_seconds * config.prompts_per_step / self.prompts_per_step * self.devices / 3600
        least_steps = config.max_steps if is_open_ended else min(config.next_evaluation(after=0), config.max_steps)
        return DeviceHours(least_steps * per_step, config.max_steps * per_step)

    def total(self, configs: Sequence[Config], is_open_ended: bool = False) -> DeviceHours:
        costs = [self.device_hours(config, is_open_ended) for config in configs]
        return DeviceHours(sum(cost.least for cost in costs), sum(cost.most for cost in costs))

    def describe(self) -> str:
        return (
            f"From {'a measured' if self.is_measured else 'an estimated'} step time of {self.step_seconds:.3g} s at "
            f"{self.prompts_per_step} prompts on {self.devices} devices. Start-up and evaluations are not counted."
        )


def estimated_pace(estimate: Estimate) -> Pace | None:
    config = estimate.plan.config
    if not estimate.seconds:
        return None
    return Pace(estimate.seconds["step"], config.prompts_per_step, config.system.devices, is_measured=False)


def measured_pace(config: Config, path: Path) -> Pace:
    if not (file := bench_file(path)):
        raise BadInput(f"--bench: {path} holds no bench.json.", "Give a folder that `bench` made.")
    result = read_bench_result(file)
    # `bench` logs a local model by its absolute path.
    differing = [] if Path(result.model).name == Path(config.model.name).name else ["model.name"]
    differing += [key for key in WORK_KEYS if result.config.get(key, KEYS[key].field.default) != config.value(key)]
    prompts = result.config.get("prompts_per_step")
    if differing or type(prompts) is not int or prompts < 1:
        cause = f"--bench: {printable(file)} measured other work: {', '.join(differing or ['prompts_per_step'])}."
        raise BadInput(cause, "Run `bench` with this benchmark and these keys.")
    return Pace(result.step_seconds, prompts, result.devices, is_measured=True)


def costs(config: Config, pace: Pace, study: Study) -> dict[str, DeviceHours]:
    priced = {"run": pace.device_hours(config), "submission": pace.total([config] * MIN_RUNS)}
    with suppress(BadInput):  # `calibrate` would refuse these keys
        is_open_ended = config.eval.provisional  # without a target, each run goes on to max_steps
        runs = [batch for batch, seeds in batch_sizes(config, study, is_open_ended) for _ in range(seeds)]
        priced["calibration"] = pace.total(runs, is_open_ended)
    return priced
