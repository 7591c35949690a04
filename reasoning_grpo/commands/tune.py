"""`tune`: change one system key at a time, keep what beats the noise, and write the result as a system file."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.schema import FORMAT_VERSION
from reasoning_grpo.config.yaml_values import yaml_text
from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.launch.inputs import ready_model
from reasoning_grpo.tools.bench.choices import Choices, default_choices
from reasoning_grpo.tools.bench.random_weights import initial_weights
from reasoning_grpo.tools.bench.search import Search, describe
from reasoning_grpo.tools.bench.trials import PHASES, Trials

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
    choices = choices or default_choices(config.system, on_cpu=accelerator_bytes(config.system) is None)
    with initial_weights(source, random_weights) as (model_folder, read):
        trials = Trials(config, model_folder, read, steps)
        search = Search(config, trials, deadline=time.monotonic() + 60 * minutes)
        best = search.best_of(choices)
        print(*_table(search), sep="\n", flush=True)
        if best.failure:
            print("No trial finished, so no system file was written.")
            return 1
        if best.changes:
            reference = LEAST_MEMORY if search.results[0].failure else {}
            difference, tolerance = trials.gradient_difference(reference, best.changes)
            print(f"The winner's gradient differs from the default's by {difference:.1e} (limit {tolerance:g}).")
            if not difference <= tolerance:
                print("That is more than rounding explains, so no system file was written.")
                return 1
        else:
            print("No change beats the noise, so the starting settings stay.")

    values = changed(config, best.changes).model_dump(mode="json", include={"submission", "system"})
    output.write_text(yaml_text({"format_version": FORMAT_VERSION} | values), encoding="utf-8")
    print(f"Wrote {output}. Use it with system={output}")
    return 0


def _table(search: Search) -> Iterator[str]:
    columns = ["step", *PHASES]
    yield f"Seconds a step, fastest first. A change is kept (*) if it gains over {math.expm1(search.noise):.0%} twice."
    yield "  #" + "".join(f"{name:>13}" for name in [*columns, "peak GiB"]) + "  settings"
    for place, trial in enumerate(sorted(search.results, key=lambda one: sum(one.by_step) or math.inf), 1):
        if trial.failure:
            yield f"  -{'failed':>13}  {describe(trial.changes)}: {trial.failure}"
        else:
            values = [*(trial.means[f"{name}_seconds"] for name in columns), trial.means["peak_memory_gib"]]
            mark = "*" if trial is search.best else " "
            yield f"{mark}{place:2}{''.join(f'{value:13.2f}' for value in values)}  {describe(trial.changes)}"
