"""Run `tune`: search the system keys and the schedule, verify the winner's gradient, and write a system file."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.loading import SCHEDULE_KEYS
from reasoning_grpo.config.schema import FORMAT_VERSION
from reasoning_grpo.config.yaml_values import yaml_text
from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.launch.model import ready_model
from reasoning_grpo.tools.bench.choices import Choices, default_choices, schedule_choices
from reasoning_grpo.tools.bench.random_weights import initial_weights
from reasoning_grpo.tools.bench.search import Search
from reasoning_grpo.tools.bench.trials import Trial, Trials

# The reference for the gradient if the starting settings do not run, as when they run out of memory.
LEAST_MEMORY = {"system.micro_batch_tokens": 1, "system.activation_checkpointing": True}


@dataclass(frozen=True)
class Tuning:
    best: Trial
    is_complete: bool  # every trial fitted into the time budget
    gradient_difference: float = 0.0  # relative to the starting settings' gradient, if `best` changes any
    tolerance: float = 0.0

    @property
    def succeeded(self) -> bool:
        is_conclusive = self.is_complete or bool(self.best.changes)
        return is_conclusive and not self.best.failure and self.gradient_difference <= self.tolerance


def run_tune(
    config: Config,
    choices: Choices,
    steps: int,
    minutes: float,
    output: Path,
    random_weights: bool,
    after_search: Callable[[Search], None],
) -> Tuning:
    """Write `output` only if tuning succeeds. `after_search` sees the trials before the gradient check can raise."""
    if config.system.nodes > 1:
        raise BadInput("`tune` runs on one node.", "Set system.nodes=1, and system.ranks to that node's devices.")
    if output.exists() or not output.absolute().parent.is_dir():
        raise BadInput(f"--output: {output} already exists, or its folder does not. Choose a new file.")
    source = ready_model(config, for_training=True, needs_weights=not random_weights)
    if not choices:
        choices = default_choices(config.system, on_cpu=accelerator_bytes(config.system) is None)
        choices |= schedule_choices(config)
    with initial_weights(source, random_weights) as (model_folder, read):
        trials = Trials(config, model_folder, read, steps)
        search = Search(config, trials, deadline=time.monotonic() + 60 * minutes)
        best = search.best_of(choices)
        after_search(search)
        tuning = Tuning(best, search.is_complete)
        if best.changes:
            reference = LEAST_MEMORY if search.results[0].failure else {}
            tuning = Tuning(best, search.is_complete, *trials.gradient_difference(reference, best.changes))
    if tuning.succeeded:
        values = changed(config, best.changes).model_dump(mode="json", include={"submission", "system"})
        values |= {key: value for key, value in best.changes.items() if key in SCHEDULE_KEYS}
        output.write_text(yaml_text({"format_version": FORMAT_VERSION} | values), encoding="utf-8")
    return tuning
