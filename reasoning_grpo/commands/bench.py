"""`bench`: the speed of the real loop on fixed work."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from reasoning_grpo import __version__
from reasoning_grpo.config import Config
from reasoning_grpo.launch.inputs import ready_model
from reasoning_grpo.launch.jobs import job_folder, require_new_folder, run_job
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.tuning.fixed_work import fixed_config
from reasoning_grpo.tuning.measurement import MEASURE, Measurement
from reasoning_grpo.tuning.random_weights import starting_weights

FORMAT_VERSION = 1
NOTE = "Speed on made-up work. This is not a time to target."
# Each figure's label and format.
ROWS = {
    "step_seconds": ("Seconds a step", ",.3f"),
    "generation_seconds": ("  generation", ",.3f"),
    "verification_seconds": ("  verification", ",.3f"),
    "selection_seconds": ("  selection", ",.3f"),
    "training_seconds": ("  training", ",.3f"),
    "weight_sync_seconds": ("  weight sync", ",.3f"),
    "waiting_seconds": ("  waiting for workers", ",.3f"),
    "generated_tokens": ("Tokens generated a step", ",.0f"),
    "trained_tokens": ("Tokens trained a step", ",.0f"),
    "length_median": ("Tokens in the median answer", ",.0f"),
    "length_p90": ("  90th percentile", ",.0f"),
    "length_p99": ("  99th percentile", ",.0f"),
    "length_max": ("  longest", ",.0f"),
    "tokens_per_second_per_device": ("Tokens/s a device", ",.1f"),
    "generation_tokens_per_second_per_device": ("  in generation", ",.1f"),
    "training_tokens_per_second_per_device": ("  in training", ",.1f"),
    "training_mfu": ("Training MFU, of the measured rate", ".1%"),
    "training_mfu_of_peak": ("Training MFU, of the stated peak", ".1%"),
    "slot_use": ("Decoding slots in use", ".1%"),
    "straggler_seconds": ("Seconds waiting for the slowest", ",.3f"),
    "engine_idle": ("Engines idle", ".1%"),
    "trainer_idle": ("Trainers idle", ".1%"),
    "peak_memory_gib": ("Peak GiB on a rank", ",.2f"),
    "compilations": ("Compilations a step", ".1f"),
}


def bench(config: Config, steps: int, random_weights: bool, node: Node, as_json: bool) -> int:
    work = fixed_config(config, steps)
    require_new_folder(config, node)
    source = ready_model(work, for_training=True, needs_weights=not random_weights)
    with (
        job_folder(config, node, f"bench-{config.benchmark}") as folder,
        starting_weights(source, random_weights) as (model_folder, read),
    ):
        measured = run_job(MEASURE, work, folder, model_folder, node, read)
    if not node.is_first:
        return 0
    result = _result(work, measured, random_weights)
    (folder.path / "bench.json").write_text(json.dumps(result, indent=2) + "\n")
    print(json.dumps(result) if as_json else "\n".join([*_table(result), f"Folder: {folder.path}"]))
    return 0


def _result(config: Config, measured: Measurement, random_weights: bool) -> dict[str, Any]:
    means, platform = measured.means(), asdict(measured.platform)
    figures = [name for name in ROWS if name in means]
    return {
        "format_version": FORMAT_VERSION,
        "note": NOTE,
        "version": __version__,
        "benchmark": config.benchmark,
        "model": config.model.name,
        "random_weights": random_weights,
        "seed": config.seed,
        "steps": len(measured.steps),
        "devices": config.system.ranks,
        "max_lag": config.rollout.max_lag,
        "segments": config.rollout.segments,
        **{name: platform[name] for name in ("device", "engine", "precision", "engine_precisions", "matmul_tflops")},
        "trainer": config.system.trainer,
        "peak_tflops": config.system.peak_tflops,
        **{name: means[name] for name in figures},
        "spread": {name: measured.spread(name) for name in figures},
    }


def _table(result: dict[str, Any]) -> Iterator[str]:
    lowered = "".join(f", {part} in {name}" for part, name in result["engine_precisions"].items())
    yield NOTE
    weights = " with random weights" if result["random_weights"] else ""
    schedule = f"lag {result['max_lag']}, segments {result['segments']}"
    yield f"{result['benchmark']}: {result['model']}{weights}, seed {result['seed']}, {schedule}"
    yield (
        f"{result['devices']} × {result['device']} in {result['precision']}{lowered}; engine {result['engine']}; "
        f"trainer {result['trainer']}; matrix products at {result['matmul_tflops']:.3g} TFLOP/s a device"
    )
    steps = f"Over {result['steps']} steps"
    yield f"\n{steps:36}" + "".join(f"{name:>12}" for name in ("mean", "deviation", "min", "max"))
    for name, spread in result["spread"].items():
        label, form = ROWS[name]
        values = [result[name], spread["deviation"], spread["min"], spread["max"]]
        yield f"{label:36}" + "".join(f"{'-' if value is None else format(value, form):>12}" for value in values)
