"""`bench`: measure the speed of the real loop on fixed work."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

from reasoning_grpo import __version__
from reasoning_grpo.config import Config
from reasoning_grpo.launch.host import ready_model
from reasoning_grpo.launch.jobs import job_folder, require_new_folder, run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.energy import SOURCES, measured_energy
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.metrics import speed_metrics
from reasoning_grpo.tools.bench.fixed_work import fixed_config
from reasoning_grpo.tools.bench.lengths import prompt_length
from reasoning_grpo.tools.bench.measurement import MEASURE, Measurement, initial_weights
from reasoning_grpo.tools.bench.result import FILE, FORMAT_VERSION, ROWS
from reasoning_grpo.tools.display import table_text

NOTE = "Speed on synthetic work. This is not a time to target."


def bench(config: Config, steps: int, random_weights: bool, node: Node, as_json: bool) -> int:
    work = fixed_config(config, steps)
    require_new_folder(config, node)
    source = ready_model(work, for_training=True, needs_weights=not random_weights)
    with (
        job_folder(config, node, f"bench-{config.benchmark}") as folder,
        initial_weights(source, random_weights) as (model_folder, read),
    ):
        measured = run_job(MEASURE, work, folder, model_folder, node, read, is_metered=True)
    if not node.is_main:
        return 0
    measured, energy_source = _with_derived_metrics(measured, work, folder)
    result = _result(work, measured, random_weights) | {"energy_source": energy_source}
    (folder.path / FILE).write_text(json.dumps(result, indent=2) + "\n")
    if as_json:
        print(json.dumps(result))
    else:
        print(*_heading(result), "", _table(result), f"Folder: {folder.path}", sep="\n")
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


def _with_derived_metrics(measured: Measurement, config: Config, folder: RunFolder) -> tuple[Measurement, str | None]:
    """Add each step's prompt tokens and energy. Also return the energy's source, if it was measured."""
    ends = measured.ends_ms
    steps = [step | {"prompt_tokens": step["candidates"] * prompt_length(config)} for step in measured.steps]
    if energy := measured_energy(folder, config.system.nodes, ends[0], ends[-1]):
        for step, span in zip(steps, pairwise(ends), strict=True):
            step["joules_per_step"] = energy.during(*span).joules
    steps = [step | speed_metrics(step, config.system) for step in steps]
    return replace(measured, steps=steps), energy.source if energy else None


def _result(config: Config, measured: Measurement, random_weights: bool) -> dict[str, Any]:
    means, platform = measured.means(), asdict(measured.platform)
    names = [name for name in ROWS if name in means]
    return {
        "format_version": FORMAT_VERSION,
        "note": NOTE,
        "version": __version__,
        "benchmark": config.benchmark,
        "model": config.model.name,
        "random_weights": random_weights,
        "seed": config.seed,
        "steps": len(measured.steps),
        "devices": config.system.devices,
        "max_lag": config.rollout.max_lag,
        "segments": config.rollout.segments,
        **{name: platform[name] for name in ("device", "engine", "precision", "engine_precisions", "matmul_tflops")},
        "trainer": config.system.trainer,
        "peak_tflops": config.system.peak_tflops,
        **{name: means[name] for name in names},
        "spread": {name: measured.spread(name) for name in names},
        "config": config.values(),
    }
