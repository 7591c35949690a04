"""The metrics in bench.json, and a reader for that file as any release wrote it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.tools.user_files import MAX_BYTES, read_versioned

FORMAT_VERSION = 1
FILE = "bench.json"
# Each metric's label and format.
ROWS = {
    "step_seconds": ("Step time (s)", ",.3f"),
    "generation_seconds": ("  generation", ",.3f"),
    "verification_seconds": ("  verification", ",.3f"),
    "selection_seconds": ("  selection", ",.3f"),
    "training_seconds": ("  training", ",.3f"),
    "weight_sync_seconds": ("  weight sync", ",.3f"),
    "waiting_seconds": ("  waiting for rollout workers", ",.3f"),
    "generated_tokens": ("Generated tokens per step", ",.0f"),
    "trained_tokens": ("Trained tokens per step", ",.0f"),
    "length_median": ("Completion length, median", ",.0f"),
    "length_p90": ("  90th percentile", ",.0f"),
    "length_p99": ("  99th percentile", ",.0f"),
    "length_max": ("  maximum", ",.0f"),
    "tokens_per_second_per_device": ("Tokens/s per device", ",.1f"),
    "generation_tokens_per_second_per_device": ("  in generation", ",.1f"),
    "training_tokens_per_second_per_device": ("  in training", ",.1f"),
    "tokens_with_prompts_per_second_per_device": ("  with prompts counted", ",.1f"),
    "training_mfu": ("Training MFU, of the measured rate", ".1%"),
    "training_mfu_of_peak": ("Training MFU, of the stated peak", ".1%"),
    "slot_use": ("Decoding slots in use", ".1%"),
    "straggler_seconds": ("Waiting for stragglers (s)", ",.3f"),
    "engine_idle": ("Engines idle", ".1%"),
    "trainer_idle": ("Trainers idle", ".1%"),
    "peak_memory_gib": ("Peak memory per rank (GiB)", ",.2f"),
    "joules_per_step": ("Energy per step (J)", ",.1f"),
    "joules_per_token": ("Energy per generated token (J)", ".3g"),
    "compilations": ("Compilations per step", ".1f"),
}
NonNegative = Annotated[float, Field(ge=0, lt=1e30)]


class Spread(BaseModel):
    min: NonNegative
    max: NonNegative
    deviation: NonNegative | None


class BenchResult(BaseModel):
    path: Path
    benchmark: str
    model: str
    seed: int
    steps: int
    devices: int = Field(ge=1, le=2**30)
    device: str
    engine: str
    trainer: str = "fsdp"
    precision: str
    step_seconds: NonNegative = Field(gt=1e-9)
    tokens_per_second_per_device: NonNegative = Field(gt=1e-9)
    energy_source: Literal["node", "board"] | None = None
    figures: dict[str, NonNegative]
    spread: dict[str, Spread]
    config: dict[str, Any]  # by dotted key. Empty for a result of release 0.2 that came without its folder.


def bench_file(path: Path) -> Path | None:
    file = path / FILE if path.is_dir() else path
    return file if file.suffix == ".json" and file.is_file() else None


def read_bench_result(file: Path) -> BenchResult:
    def validate(fields: dict[str, Any]) -> BenchResult:
        if "config" not in fields:
            beside = file.with_name("config.yaml")
            fields["config"] = read_yaml_values(beside) if beside.exists() else {}
        figures = {name: fields[name] for name in ROWS if name in fields}
        return BenchResult.model_validate(fields | {"path": file, "figures": figures})

    fix = "Give a folder that `bench` made, or its bench.json."
    return read_versioned(file, validate, FORMAT_VERSION, MAX_BYTES, "a result of `bench`", fix)
