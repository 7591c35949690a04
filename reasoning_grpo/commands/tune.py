"""`tune`: find fast system keys, and write them as a system file."""

import math
from pathlib import Path

from reasoning_grpo.activity import PHASES
from reasoning_grpo.config import Config
from reasoning_grpo.tools.bench.choices import Choices
from reasoning_grpo.tools.bench.search import Search, describe
from reasoning_grpo.tools.bench.tune import run_tune
from reasoning_grpo.tools.tables import table_text

# The metric in each column.
COLUMNS = {name: f"{name}_seconds" for name in ("step", *PHASES) if name != "evaluation"}
COLUMNS["peak GiB"] = "peak_memory_gib"


def tune(
    config: Config, choices: Choices, steps: int, minutes: float, output: Path, random_weights: bool = False
) -> int:
    tuning = run_tune(config, choices, steps, minutes, output, random_weights, after_search=_print_trials)
    if not tuning.is_complete:
        print("The search is incomplete, since its time ran out. Raise --minutes, or give fewer values to try.")
    if tuning.best.failure:
        print("No trial finished, so no system file was written.")
        return 1
    if not (tuning.is_complete or tuning.best.changes):
        print("It had confirmed no gain by then, so no system file was written.")
        return 1
    if tuning.best.changes:
        difference = f"{tuning.gradient_difference:.1e} (limit {tuning.tolerance:g})"
        print(f"The winner's gradient differs from the default's by {difference}.")
    else:
        print("No change beats the noise, so the starting settings stay.")
    if not tuning.succeeded:
        print("That is more than rounding explains, so no system file was written.")
        return 1
    print(
        "`tune` measures speed, not convergence. With rollout.segments or rollout.max_lag, a run may need more "
        "samples, so confirm the gain with whole runs."
    )
    print(f"Wrote {output}. Use it with system={output}")
    return 0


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
