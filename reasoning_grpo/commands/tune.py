"""`tune`: change one system key at a time, keep what is faster, and write the result as a system file."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.schema import FORMAT_VERSION
from reasoning_grpo.distributed.layout import accelerator_bytes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.inputs import ready_inputs, require_one_node
from reasoning_grpo.tuning.choices import Choices, default_choices
from reasoning_grpo.tuning.trials import PHASES, Changes, Trial, Trials

# The reference for the gradient if the starting settings do not run, as when they run out of memory.
LEAST_MEMORY = {"system.micro_batch_tokens": 1, "system.activation_checkpointing": True}


def tune(config: Config, choices: Choices, steps: int, minutes: float, output: Path) -> int:
    require_one_node(config, "tune")
    if output.exists() or not output.absolute().parent.is_dir():
        raise BadInput(f"--output: {output} already exists, or its folder does not. Choose a new file.")
    inputs = ready_inputs(config, for_training=True)
    choices = choices or default_choices(config.system, on_cpu=accelerator_bytes(config.system) is None)
    with tempfile.TemporaryDirectory(dir=output.absolute().parent, prefix=".tune-") as scratch:
        trials = Trials(config, inputs, steps, Path(scratch))
        results = _search(config, trials, choices, deadline=time.monotonic() + 60 * minutes)
        ranked = sorted(results, key=_step_seconds)
        print(*_table(ranked), sep="\n", flush=True)
        best = ranked[0]
        if best.failure:
            print("No trial finished, so no system file was written.")
            return 1
        if best.changes:
            reference = LEAST_MEMORY if results[0].failure else {}
            difference, tolerance = trials.gradient_difference(reference, best.changes)
            print(f"The winner's gradient differs from the default's by {difference:.1e} (limit {tolerance:g}).")
            if not difference <= tolerance:
                print("That is more than rounding explains, so no system file was written.")
                return 1
        else:
            print("The starting settings are the fastest.")

    values = changed(config, best.changes).model_dump(mode="json", include={"submission", "system"})
    output.write_text(yaml.safe_dump({"format_version": FORMAT_VERSION} | values, sort_keys=False), encoding="utf-8")
    print(f"Wrote {output}. Use it with system={output}")
    return 0


def _search(config: Config, trials: Trials, choices: Choices, deadline: float) -> list[Trial]:
    results: list[Trial] = []

    def attempt(changes: Changes) -> None:
        changes = {key: value for key, value in changes.items() if value != config.value(key)}
        if all(changes != result.changes for result in results):
            print(f"Trial {len(results) + 1}: {_describe(changes)}", file=sys.stderr, flush=True)
            results.append(trials.run(changes, deadline - time.monotonic()))

    attempt({})
    for key, values in choices.items():
        best = min(results, key=_step_seconds)
        for value in values:
            attempt(best.changes | {key: value})
    return results


def _step_seconds(trial: Trial) -> float:
    return trial.seconds.get("step", float("inf"))


def _describe(changes: Changes) -> str:
    return " ".join(f"{key}={json.dumps(value).strip(chr(34))}" for key, value in changes.items()) or "as given"


def _table(ranked: list[Trial]) -> Iterator[str]:
    columns = ["step", *PHASES]
    yield "Seconds a step, fastest first"
    yield "  #" + "".join(f"{name:>13}" for name in [*columns, "peak GiB"]) + "  settings"
    for place, trial in enumerate(ranked, 1):
        if trial.failure:
            yield f"  -{'failed':>13}  {_describe(trial.changes)}: {trial.failure}"
        else:
            cells = "".join(f"{value:13.2f}" for value in [*map(trial.seconds.get, columns), trial.peak_gib])
            yield f"{place:3}{cells}  {_describe(trial.changes)}"
