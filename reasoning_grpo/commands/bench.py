"""`bench`: measure the speed of the real loop on fixed work."""

import json
from collections.abc import Iterator
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.output.energy import SOURCES
from reasoning_grpo.tools.bench.result import ROWS
from reasoning_grpo.tools.bench.run import run_bench
from reasoning_grpo.tools.tables import table_text


def bench(config: Config, steps: int, random_weights: bool, node: Node, as_json: bool) -> int:
    if finished := run_bench(config, steps, random_weights, node):
        result, folder = finished
        if as_json:
            print(json.dumps(result))
        else:
            print(*_heading(result), "", _table(result), f"Folder: {folder}", sep="\n")
    return 0


def _heading(result: dict[str, Any]) -> Iterator[str]:
    yield result["note"]
    weights = " with random weights" if result["random_weights"] else ""
    schedule = f"lag {result['max_lag']}, segments {result['segments']}"
    yield f"{result['benchmark']}: {result['model']}{weights}, seed {result['seed']}, {schedule}"
    lowered = "".join(f", {part} in {name}" for part, name in result["engine_precisions"].items())
    yield (
        f"{result['devices']} × {result['device']} in {result['precision']}{lowered}; engine {result['engine']}; "
        f"trainer {result['trainer']}; matmul at {result['matmul_tflops']:.3g} TFLOP/s per device"
    )
    if result["energy_source"]:
        yield f"Energy is from {SOURCES[result['energy_source']]}."


def _table(result: dict[str, Any]) -> str:
    rows = []
    for name, spread in result["spread"].items():
        label, form = ROWS[name]
        values = [result[name], spread["deviation"], spread["min"], spread["max"]]
        rows.append([label, *("-" if value is None else format(value, form) for value in values)])
    header = [f"Over {result['steps']} steps", "mean", "std dev", "min", "max"]
    return table_text(rows, header, right_aligned=range(1, len(header)))
