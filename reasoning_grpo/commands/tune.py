"""`tune`: find fast system keys, and write them as a system file."""

import math
import time
from pathlib import Path

from reasoning_grpo.activity import PHASES
from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.loading import SCHEDULE_KEYS
from reasoning_grpo.config.schema import FORMAT_VERSION
from reasoning_grpo.config.yaml_values import yaml_text
from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.host import ready_model
from reasoning_grpo.tools.bench.choices import Choices, default_choices, schedule_choices
from reasoning_grpo.tools.bench.measurement import initial_weights
from reasoning_grpo.tools.bench.search import Search, Trials, describe
from reasoning_grpo.tools.display import table_text

# The metric in each column.
COLUMNS = {name: f"{name}_seconds" for name in ("step", *PHASES) if name != "evaluation"}
COLUMNS["peak GiB"] = "peak_memory_gib"
# The reference for the gradient if the starting settings do not run, as when they run out of memory.
LEAST_MEMORY = {"system.micro_batch_tokens": 1, "system.activation_checkpointing": True}


def tune(
    config: Config, choices: Choices, steps: int, minutes: float, output: Path, random_weights: bool = False
) -> int:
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
        _print_trials(search)
        if refusal := _refusal(search, trials):
            print(f"{refusal}, so no system file was written.")
            return 1
    values = changed(config, best.changes).model_dump(mode="json", include={"submission", "system"})
    values |= {key: value for key, value in best.changes.items() if key in SCHEDULE_KEYS}
    output.write_text(yaml_text({"format_version": FORMAT_VERSION} | values), encoding="utf-8")
    print(
        "`tune` measures speed, not convergence. With rollout.segments or rollout.max_lag, a run may need more "
        "samples, so confirm the gain with whole runs."
    )
    print(f"Wrote {output}. Use it with system={output}")
    return 0


def _refusal(search: Search, trials: Trials) -> str | None:
    """Verify the winner's gradient. Return why the search's result cannot be used, if it cannot."""
    if not search.is_complete:
        print("The search is incomplete, since its time ran out. Raise --minutes, or give fewer values to try.")
    if search.best.failure:
        return "No trial finished"
    if search.best.changes:
        reference = LEAST_MEMORY if search.results[0].failure else {}
        difference, tolerance = trials.gradient_difference(reference, search.best.changes)
        print(f"The winner's gradient differs from the default's by {difference:.1e} (limit {tolerance:g}).")
        return None if difference <= tolerance else "That is more than rounding explains"
    if not search.is_complete:
        return "It had confirmed no gain by then"
    print("No change beats the noise, so the starting settings stay.")
    return None


def _print_trials(search: Search) -> None:
    rows = []
    for place, trial in enumerate(sorted(search.results, key=lambda trial: sum(trial.step_seconds) or math.inf), 1):
        settings = describe(trial.changes)
        if trial.failure:
            blanks = [""] * (len(COLUMNS) - 1)
            rows.append(["-", "failed", *blanks, f"{settings}: {trial.failure}"])
        else:
            number = f"* {place}" if trial is search.best else str(place)
            rows.append([number, *(f"{trial.means[metric]:.2f}" for metric in COLUMNS.values()), settings])
    print(f"Step time (s), fastest first. A change is kept (*) if it gains over {math.expm1(search.noise):.0%} twice.")
    print(table_text(rows, ["#", *COLUMNS, "settings"], right_aligned=range(1 + len(COLUMNS))), flush=True)
